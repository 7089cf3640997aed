import json
from collections import Counter

import numpy as np
import pytest
import torch
from tiny_models import tiny_model

from rollhouse.cli import main
from rollhouse.envs.rearrange import load_tasks
from rollhouse.errors import InputError
from rollhouse.llm_bridges.backends import open_backend
from rollhouse.llm_bridges.preferences import CaptionCounts
from rollhouse.llm_bridges.pretrained import load_tokenizer
from rollhouse.llm_bridges.watermark import SCHEMES, Watermark, win_max, z_score

PROMPTS = [f"text {number}" for number in range(8)]


def written(kind="llama", prompts=PROMPTS, **options):
    backend = open_backend(tiny_model(kind), **{"temperature": 1.0, "cache": False} | options)
    return [reply.text for reply in backend.complete(prompts, max_tokens=30)]


def test_z_and_win_max_on_known_masks():
    assert z_score(50, 100, 0.25) == pytest.approx(5.7735, abs=1e-4)
    mask = np.repeat([False, True, False], [40, 20, 40])
    assert z_score(mask.sum(), 100, 0.25) == pytest.approx(-1.1547, abs=1e-4)
    z, start, end, p_value = win_max(mask, 0.25)
    assert (z, start, end) == (pytest.approx(7.7460, abs=1e-4), 40, 60) and 81 * 0.25**20 < p_value < 1e-8


@pytest.mark.parametrize("scheme", SCHEMES)
def test_uniform_logits_turn_green_with_the_known_chance(scheme):
    logits = Watermark("key", scheme=scheme).favour(torch.zeros(1, 200_000), torch.arange(200_000)[None], [[5, 9, 2]])
    assert logits.softmax(1)[logits > 0].sum().item() == pytest.approx(0.7112, abs=0.005)


def test_what_a_key_means_never_changes():
    tokens = torch.arange(24)[None]
    found = {
        s: Watermark("key", scheme=s).favour(torch.zeros(1, 24), tokens, [[5, 9]])[0].nonzero()[:, 0].tolist()
        for s in SCHEMES
    }
    assert found == {
        "self": [4, 9, 12, 13, 14, 15, 20, 21],
        "left": [1, 4, 7, 8, 13, 18, 20],
        "sum": [13, 14, 15, 17, 19, 23],
        "min": [1, 4, 19, 22],
        "skip": [0, 3, 5, 8, 10, 20],
    }


@pytest.mark.parametrize(("kind", "scheme"), [("llama", "self"), ("gpt2", "left"), ("llama", "sum")])
def test_marked_text_is_found_with_its_key_alone_and_inside_other_text(kind, scheme):
    mark, tokenizer = Watermark("key", scheme=scheme, delta=6), load_tokenizer(tiny_model(kind))
    tokenizer.backend_tokenizer.decoder = None
    marked, plain = ([text[::2] for text in written(kind, watermark=own)] for own in (mark, None))
    found = mark.detect(marked, tokenizer)
    assert found.verdict() == "marked" and mark.detect(marked * 3, tokenizer) == found
    assert Watermark("other", scheme=scheme).detect(marked, tokenizer).verdict() == "not detected"
    assert mark.detect(plain, tokenizer).verdict() == "not detected"
    mixed = mark.detect([*plain[:4], *marked, *plain[4:]], tokenizer)
    assert mixed.window_z > mixed.z and mixed.window == pytest.approx((4, 12), abs=2)


def test_false_positives_keep_their_rate_on_repetitive_templates():
    texts, tokenizer = [task.instruction for task in load_tasks("new_scenes")] * 2, load_tokenizer(tiny_model())
    found = [Watermark(str(key)).detect(texts[:: 1 + key % 7], tokenizer) for key in range(100)]
    assert 0.75 < np.std([one.z for one in found]) < 1.25
    assert sum(one.p_value <= 0.05 for one in found) <= 10 and sum(one.window_p_value <= 0.05 for one in found) <= 5


def test_little_or_no_text_gets_no_verdict():
    for texts in ([], [""], ["go"]):
        assert Watermark("key").detect(texts, tiny_model()).verdict() == "insufficient text"


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_sampling_follows_the_seed_and_not_the_batch(kind):
    texts = written(kind)
    assert written(kind, PROMPTS[2:4]) == texts[2:4]
    assert written(kind, seed=1) != texts
    assert written(kind, top_p=1e-6) == written(kind, temperature=0) != texts


def test_the_cache_tells_keys_apart_and_holds_none(tmp_path):
    path = tmp_path / "replies.sqlite"
    first, second = (written(cache=path, watermark=Watermark(key)) for key in ("first secret", "second secret"))
    assert first != second and b"secret" not in path.read_bytes()


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_p": 0}, {"seed": 0.5}, {"watermark": "key"}])
def test_bad_sampling_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        written(**options)


@pytest.mark.slow
def test_the_commands_mark_and_find_captions_with_a_real_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = ["--model", "google/flan-t5-small"]
    captions = Counter(task.instruction for task in load_tasks("rephrasing")[:12])
    CaptionCounts(captions).save("plain.jsonl")
    marking = ["tasks", "mark", "plain.jsonl", *model, "--out", "marked.jsonl", "--delta", "8", "--model-kwargs"]
    monkeypatch.delenv("ROLLHOUSE_WATERMARK_KEY", raising=False)
    assert main([*marking, "{}"]) == 2 and "ROLLHOUSE_WATERMARK_KEY" in capsys.readouterr().err
    monkeypatch.setenv("ROLLHOUSE_WATERMARK_KEY", "a secret")
    assert main([*marking, '{"url": "unused"}']) == 2 and "only a local model" in capsys.readouterr().err
    assert main([*marking, '{"cache": false}']) == 0
    marked = CaptionCounts.load("marked.jsonl").counts
    assert marked.total() == captions.total()
    (tmp_path / "lines.txt").write_text("\r\n".join(marked))
    for name, verdict in {"marked.jsonl": "marked", "lines.txt": "marked", "rephrasing": "not detected"}.items():
        capsys.readouterr()
        assert main(["tasks", "detect", name, *model, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["verdict"] == verdict


TEXTS = ["Bring the café's mug to the sofa.", "Shut the fridge."]
ROWS = [json.dumps({"caption": text, "count": 2.0}, ensure_ascii=False) for text in TEXTS]


def detected(tmp_path, monkeypatch, capsys, data):
    monkeypatch.setenv("ROLLHOUSE_WATERMARK_KEY", "key")
    (tmp_path / "file").write_bytes(data)
    code = main(["tasks", "detect", str(tmp_path / "file"), "--model", tiny_model(), "--json"])
    return capsys.readouterr().err if code else json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("lines", [TEXTS, ROWS], ids=["text", "captions"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_scored_by_its_texts(lines, encoding, tmp_path, monkeypatch, capsys):
    found = detected(tmp_path, monkeypatch, capsys, "\r\n\r\n".join(lines).encode(encoding))
    assert found["z"] == Watermark("key").detect(TEXTS, tiny_model()).z


@pytest.mark.parametrize("layout", ["```json\n{}\n{}\n```", "// mine\n{}\n{}", "[\n{},\n{}\n]"])
def test_json_in_another_layout_is_not_scored_as_prose(layout, tmp_path, monkeypatch, capsys):
    found = detected(tmp_path, monkeypatch, capsys, layout.format(*ROWS).encode())
    assert found["z"] == Watermark("key").detect(TEXTS, tiny_model()).z

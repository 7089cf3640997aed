import json
import math
from types import SimpleNamespace

import pytest
import torch
from tiny_models import tiny_model

from rollhouse.cli import main
from rollhouse.errors import InputError
from rollhouse.llm_bridges.dissection import ProbePair, dissect, read_pairs, save_pairs
from rollhouse.llm_bridges.pretrained import load_pretrained, load_tokenizer

# A text is three bits: its topic, its style and its fact. 1 is the tuning's own.
PAIRS = [ProbePair(*row) for row in [("topic", "111", "011"), ("style", "111", "101"), ("facts", "111", "110")]]
PAIRS += [ProbePair("topic+style", "111", "001"), ProbePair("facts", "010", "011", general=True)]


class Bits(torch.nn.Module):
    config, device = SimpleNamespace(vocab_size=2), "cpu"

    def __init__(self, *chances):
        super().__init__()
        self.logits = torch.tensor([[1 - chance, chance] for chance in chances]).log()

    def forward(self, input_ids):
        return SimpleNamespace(logits=self.logits.expand(len(input_ids), -1, -1))


def tokenizer(texts, **_):
    return {"input_ids": [[*map(int, text)] for text in texts]}


tokenizer.bos_token_id = tokenizer.eos_token_id = 0
BASE, TUNED = Bits(0.5, 0.5, 0.5), Bits(0.9, 0.8, 0.6)


def test_the_shifts_of_independent_factors():
    same, found = dissect(BASE, [BASE, ("tuned", TUNED)], PAIRS, tokenizer)
    assert [shift.mean for shift in found.tuned.values()] == pytest.approx([math.log(n) for n in (9, 4, 1.5, 36)])
    assert (found.fact_share, found.interaction) == pytest.approx((0.1016, 0), abs=1e-4)
    assert found.forgetting == pytest.approx(math.log(1.5)) and found.name == "tuned"
    assert found.tuned["style"].by_position == pytest.approx([0, math.log(4)])
    assert found.loss == pytest.approx(-math.log(0.9 * 0.8 * 0.6) / 3)
    assert {shift.mean for shift in same.tuned.values()} == {0} and same.fact_share is None


def test_swapping_a_pair_flips_its_sign_and_the_interval_spans_the_pairs():
    swapped = ProbePair("topic", "011", "111")
    assert dissect(BASE, [TUNED], [swapped], tokenizer)[0].tuned["topic"].mean == pytest.approx(-math.log(9))
    both = dissect(BASE, [TUNED], [swapped, PAIRS[0]], tokenizer)[0].tuned["topic"]
    assert both.ci == pytest.approx((-math.log(9), math.log(9)))


def test_the_command_sees_a_fact_that_a_real_network_learned(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, real = load_pretrained("AutoModelForCausalLM", tiny_model("gpt2")), load_tokenizer(tiny_model("gpt2"))
    tokens, optimizer = torch.tensor([[1, *real("key: sink").input_ids]]), torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(15):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained("tuned")
    save_pairs(
        [ProbePair("facts", "key: sink", "key: sofa"), ProbePair("topic", "a", "a much longer text")], "pairs.jsonl"
    )
    command = ["judge", "probe", tiny_model("gpt2"), tiny_model("gpt2"), "tuned", "--pairs-file", "pairs.jsonl"]
    assert main([*command, "--plot", "probe.svg", "--json"]) == 0
    before, after = json.loads(capsys.readouterr().out)["checkpoints"]
    assert before["tuned"]["facts"]["mean"] == 0 and after["tuned"]["facts"]["mean"] > 3
    assert after["tuned"]["facts"]["by_position"][:6] == pytest.approx([0] * 6, abs=1e-4)
    assert after["forgetting"] is not None and "</svg>" in (tmp_path / "probe.svg").read_text()


def test_a_model_writes_the_pairs(tmp_path, monkeypatch):
    from chat_server import completion, serving

    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("key: sink\n\nother\n")
    with serving(lambda *_: completion("other")) as server:
        flags = [
            "--texts",
            "texts.txt",
            "--model",
            "m",
            "--model-kwargs",
            json.dumps({"url": server.url, "cache": False}),
        ]
        assert main(["judge", "probe", tiny_model(), tiny_model(), "--pairs-file", "new.jsonl", *flags]) == 0
    assert read_pairs("new.jsonl") == [
        ProbePair(f, "key: sink", "other") for f in ("topic", "style", "facts", "topic+style")
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"factor": "fact"}, "did you mean 'facts'"), ({"altered": " "}, "blank"), ({"genral": True}, "'general'")],
)
def test_a_bad_pair_is_refused_by_its_line(tmp_path, change, message):
    (tmp_path / "pairs.jsonl").write_text("\n" + json.dumps(PAIRS[0]._asdict() | change))
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        read_pairs(tmp_path / "pairs.jsonl")

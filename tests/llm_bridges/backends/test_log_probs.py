import math

import pytest
import tokenizers
import torch
import transformers
from chat_server import completion, failure, in_turn, serving, top

from rollhouse.errors import InputError
from rollhouse.llm_bridges.backends import encoder_decoder, open_backend

WORDS = ["<end>", *"abcdefgh"]
PROMPTS = ["a b c d e f g", "a b", "a b h h c", "a b c", "a b d d d d d d d e"]


def save_model(folder, kind):
    tokens = {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(kind, initializer_range=0.3, **sizes, **tokens)).eval()
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_batches_give_the_log_probabilities_of_single_passes(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder_decoder, "TOKENS_PER_PASS", 12)
    model, expected = save_model(tmp_path / "model", kind), []
    for prompt in PROMPTS:
        start = {"decoder_input_ids": torch.tensor([[0]])} if kind == "t5" else {}
        logits = model(torch.tensor([[WORDS.index(word) for word in prompt.split()]]), **start).logits[0, -1]
        expected.append(logits.log_softmax(-1)[[3, 1]].tolist())
    backend = open_backend(str(tmp_path / "model"), device="cpu", batch_size=4, cache=tmp_path / "cache")
    found = backend.log_probs(PROMPTS, ["c", "a"])
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="first tokens"):
        backend.log_probs(PROMPTS, ["a b", "a c"])
    monkeypatch.setattr(backend, "_score", None)
    assert backend.log_probs(PROMPTS, ["c", "a"]) == found


def test_batches_are_sorted_and_keep_to_their_budget():
    prompts = [[0] * length for length in (9, 2, 30, 3, 2, 2)]
    assert list(encoder_decoder.within_budget(prompts, 3, 18)) == [[1, 4, 5], [3, 0], [2]]


def ask(url, chats, **options):
    with open_backend("m", url, **{"revision": "1", "cache": False, "concurrency": 1} | options) as backend:
        return backend.log_probs(chats, ["Yes", "No"])


def test_a_servers_top_tokens_are_read_through_its_faults(tmp_path):
    half = math.log(0.25)
    faults = failure(429, retry_after="0"), failure(503, retry_after="0")
    replies = top(Yes=half, _Yes=half, No=-3.0), top(No=-0.1, the=-7.0, Yes=-9999.0), top(Well=-0.1), top(Yes=-0.01)
    with serving(in_turn(*faults, *replies)) as mock:
        both, one, neither, only = ask(mock.url, list("abcd"), cache=tmp_path / "cache")
        assert ask(mock.url, ["a"], cache=tmp_path / "cache") == [both]
    assert (both, one, neither) == (pytest.approx((math.log(0.5), -3.0)), (-7.0, -0.1), None)
    assert only == pytest.approx((-0.01, math.log(1 - math.exp(-0.01))))
    assert len(mock.requests) == 6
    assert {(r["logprobs"], r["top_logprobs"], r["max_tokens"]) for r in mock.requests} == {(True, 20, 1)}


def test_a_server_without_log_probabilities_is_named():
    with serving(lambda _: completion("Yes")) as mock, pytest.raises(InputError, match="gives no log-probabilities"):
        ask(mock.url, list("abc"))
    assert len(mock.requests) == 1

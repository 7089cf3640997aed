"""Tiny random transformers models, saved in folders, with a tokenizer that reads single characters."""

import string
import tempfile
from functools import cache
from pathlib import Path

import torch

_FOLDER = tempfile.TemporaryDirectory(prefix="tiny-models-")
WIDTH = 16


def _config(kind):
    import transformers

    common = {"vocab_size": 128, "bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.3}
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    if kind == "gpt2":
        return transformers.GPT2Config(n_embd=WIDTH, n_layer=3, n_head=4, **common)
    if kind == "bert":
        return transformers.BertConfig(**sizes, **common)
    if kind == "t5":
        return transformers.T5Config(vocab_size=128, d_model=WIDTH, d_kv=4, d_ff=32, num_layers=1, num_heads=4)
    extra = {
        "llama": {},
        "mistral": {"sliding_window": 6},
        "gemma2": {"sliding_window": 6, "head_dim": 4, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 3},
        "gpt_oss": {"sliding_window": 6, "head_dim": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
        "gemma3_text": {"sliding_window": 6, "head_dim": 4},
    }
    if kind == "gemma3":
        eyes = {**sizes, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
        return transformers.Gemma3Config(text_config=_config("gemma3_text"), vision_config=eyes, mm_tokens_per_image=4)
    return transformers.AutoConfig.for_model(kind, num_key_value_heads=2, **sizes, **common, **extra[kind])


@cache
def tiny_model(kind="llama"):
    import tokenizers
    import transformers

    folder = Path(_FOLDER.name, kind)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(_config(kind))
        if kind == "llama":  # it also writes, so it needs a head
            body, model = model, transformers.AutoModelForCausalLM.from_config(_config(kind))
            model.model = body
        model.save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", *string.printable])}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, bos_token="<s>", unk_token="<unk>")
    tokenizer.save_pretrained(folder)
    return str(folder)

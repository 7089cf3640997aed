import shutil

import pytest
import torch
import transformers
from tiny_models import tiny_model

from rollhouse.errors import InputError
from rollhouse.llm_bridges.causal import CausalBackbone


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma3"])
@torch.no_grad()
def test_sinks_and_a_multimodal_models_text_part_give_transformers_states(kind):
    backbone = CausalBackbone(tiny_model(kind))
    ids, positions, groups, lengths = backbone.tokenize(["a text beyond the window", "go"])
    states = backbone(backbone.holder.model.get_input_embeddings()(ids), positions, groups)[0]
    reference = transformers.AutoModel.from_pretrained(tiny_model(kind), attn_implementation="eager")
    expected = torch.cat([reference(input_ids=own[None])[0][0] for own in ids.split(lengths)])
    torch.testing.assert_close(states, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        # Its window is in its mask alone, and longer than the shortest check.
        ("phimoe", {"sliding_window": 20, "num_local_experts": 2}, "its states differ by"),
        ("lfm2", {"full_attn_idxs": [1]}, "not every one of its layers"),
        ("mamba", {}, "attention interface"),
    ],
)
def test_a_model_that_packing_would_change_is_refused(kind, settings, cause, tmp_path):
    shutil.copytree(tiny_model(), tmp_path, dirs_exist_ok=True)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **settings)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=cause):
        CausalBackbone(str(tmp_path))

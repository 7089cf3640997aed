"""The paper's preset, and the rollouts that a GPU would capture."""

import json
import math

import pytest
import torch
from launcher import torchrun
from quick_runs import STRIDE, train
from rehearsal import everything_stored
from tiny_models import tiny_model

import rollhouse
from rollhouse.errors import InputError

REHEARSED = {"rehearse": True, "eval_episodes": 2, "steps": 5 * STRIDE, "imitation_steps": 2 * STRIDE}


@pytest.mark.slow
@pytest.mark.parametrize(
    "network", [{"avoid_repeats": True}, {"policy": "named", "language_layers": 0, "stray_words": 0.5}]
)
def test_replayed_eager_and_resumed_runs_agree_across_the_change_of_learner(tmp_path, network):
    replayed = train("llarp", tmp_path / "replayed", **REHEARSED | network)
    eager = train("llarp", tmp_path / "eager", **REHEARSED | network | {"compile": False, "steps": 3 * STRIDE})
    resumed = rollhouse.resume(eager.path, steps=5 * STRIDE, progress=False)
    torch.testing.assert_close(everything_stored(replayed), everything_stored(resumed), rtol=0, atol=0)


def test_a_text_beyond_the_captured_cache_is_refused(tmp_path):
    with pytest.raises(InputError, match="raise instruction_tokens"):
        train("llarp", tmp_path, rehearse=True, instruction_tokens=4)


@pytest.mark.slow
def test_the_paper_preset_runs_on_two_processes_with_stand_in_models(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 224}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(eyes := tmp_path / "eyes")
    transformers.BitImageProcessorPil().save_pretrained(eyes)
    small = "--num-envs 4 --minibatch-size 64 --steps 384 --eval-episodes 2 --device cpu --instruction-tokens 0"
    command = f"-m rollhouse train llarp --env LangRearrange-v0 --preset paper {small}".split()
    stand_ins = ["--language-model", tiny_model(), "--vision", eyes, "--out", tmp_path / "run"]
    with torchrun(*command, *stand_ins) as process:
        log = process.communicate(timeout=900)[1]
    assert process.returncode == 0, log
    rows = [*map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())]
    assert [row["step"] for row in rows if math.isfinite(row.get("loss/policy", math.nan))] == [128, 256, 384]
    assert rollhouse.load(tmp_path / "run").network.backbone.holder.model.dtype == torch.bfloat16

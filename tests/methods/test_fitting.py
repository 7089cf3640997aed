from importlib import import_module

import checkout
import pytest
import torch
from safetensors.torch import load_file

import rollhouse
from rollhouse.api.registry import MODELS
from rollhouse.errors import InputError

PARALLEL = ("rssm", "dpnets", "hard-constraint-moe", "llcp", "c3", "recat")


def test_under_torchrun_a_fitter_keeps_one_model_or_refuses(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(checkout.ROOT / "scripts")
    monkeypatch.chdir(checkout.ROOT / "tests" / "support")
    import_module("experiments.launching").in_two_processes("fitters_in_processes", tmp_path)
    for name in MODELS:
        first, second = (tmp_path / rank / name for rank in "01")
        if name in PARALLEL:
            torch.testing.assert_close(load_file(first / "weights"), load_file(second / "weights"), rtol=0, atol=0)
            assert (first / "run/checkpoints/step-000000000096/state-1.safetensors").exists()
        else:
            assert all("can't run in 2 processes" in (own / "refusal").read_text() for own in (first, second)), name
            assert not (first / "run").exists()


def test_an_expert_is_not_evaluated_in_an_env_that_it_cannot_see(tmp_path):
    with pytest.raises(InputError, match="needs --eval-episodes 0"):
        rollhouse.fit("dpnets", "rollhouse/Pendulum-v1", run="expert", eval_episodes=8, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()

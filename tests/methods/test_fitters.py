import re
from contextlib import suppress
from importlib import import_module

import checkout
import pytest
import torch
from safetensors.torch import load_file
from samples import FOLDER, unpack

import rollhouse
from rollhouse.api.registry import MODELS, agent_class
from rollhouse.cli import main
from rollhouse.errors import InputError
from rollhouse.methods.common.fitter import Fitter


@pytest.mark.slow
def test_under_torchrun_a_fitter_keeps_one_model(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(checkout.ROOT / "scripts")
    monkeypatch.chdir(checkout.ROOT / "tests" / "support")
    import_module("experiments.launching").in_two_processes("fitters_in_processes", tmp_path)
    for name in MODELS:
        first, second = (tmp_path / rank / name for rank in "01")
        torch.testing.assert_close(load_file(first / "weights"), load_file(second / "weights"), rtol=0, atol=0)
        assert (first / "run/checkpoints/step-000000000096/state-1.safetensors").exists()


def test_an_expert_is_not_evaluated_in_an_env_that_it_cannot_see(tmp_path):
    with pytest.raises(InputError, match="needs --eval-episodes 0"):
        rollhouse.fit("dpnets", "rollhouse/Pendulum-v1", run="expert", eval_episodes=8, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", MODELS)
def test_a_fitter_has_no_flag_for_a_setting_that_it_drops(name, capsys):
    kind = agent_class(name).Config
    assert kind.constants and not kind().to_settings().keys() & set(kind.constants)
    with suppress(SystemExit):
        main(["fit", name, "--help"])
    flags = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert "--steps" in flags and not flags & {"--" + own.replace("_", "-") for own in kind.constants}


def test_only_the_fitter_that_runs_ppo_is_an_agent():
    assert [name for name in MODELS if issubclass(agent_class(name), rollhouse.Agent)] == ["bilevel"]
    assert [name for name in MODELS if not issubclass(agent_class(name), Fitter)] == ["bilevel"]


def test_a_dropped_setting_is_refused(tmp_path):
    with pytest.raises(InputError, match="'ema' does not apply to AToP"):
        rollhouse.fit("atop", run="pretrained:rearrange-compact", ema=True, out=tmp_path / "run")


def test_a_stored_fit_with_every_agent_setting_resumes_and_serves_as_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack(FOLDER / "run-fsar.tar.xz")
    stored = tmp_path / "run" / "config.toml"
    assert "ema_burn_in = 300" in stored.read_text()
    stored.write_text(stored.read_text().replace("ema_burn_in = 300", "ema_burn_in = 7"))
    with pytest.warns(UserWarning, match="ema_burn_in = 7 no longer applies"):
        again = rollhouse.fit("fsar", config=stored, out="again", progress=False)
    with pytest.warns(UserWarning, match="ema_burn_in = 7 no longer applies"):
        resumed = rollhouse.resume("run", 48, progress=False)
    assert (again.checkpoints.latest_step("step"), resumed.checkpoints.latest_step("step")) == (32, 48)
    assert "ema" not in stored.read_text()

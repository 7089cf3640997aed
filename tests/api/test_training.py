import random
import signal

import numpy as np
import pytest
import torch
from quick_runs import STRIDE, assert_identical, latest, same_weights, saved_steps, settings_of, train
from user_package import LinearPolicy, Reinforce

import rollhouse
from rollhouse.api.config import configure
from rollhouse.api.registry import AGENTS
from rollhouse.errors import InputError
from rollhouse.runs.directory import Run

MINE = "user_package:Reinforce"


@pytest.mark.parametrize("case", [*AGENTS, MINE])
def test_global_state_is_neither_read_nor_changed(case, tmp_path):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return generators, torch.get_num_threads(), signal.getsignal(signal.SIGINT), torch.is_grad_enabled()

    before = state()
    run = train(case, tmp_path / "a", steps=STRIDE)
    rollhouse.resume(run, 2 * STRIDE, progress=False)
    rollhouse.load(run)
    assert state() == before
    random.random(), np.random.rand(), torch.rand(1)
    assert_identical(run, train(case, tmp_path / "b", steps=2 * STRIDE))


def test_evaluating_leaves_a_frozen_part_frozen(tmp_path, monkeypatch):
    policy = LinearPolicy(3, 3)
    policy.frozen = torch.nn.Dropout().eval()
    monkeypatch.setattr(Reinforce, "build_policy", lambda *_: policy)
    train(MINE, tmp_path, steps=STRIDE)
    assert (policy.training, policy.frozen.training) == (True, False)


def test_init_carries_the_network_and_its_weights_to_another_agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = train("bc", "source", recurrent=True, sequence_steps=4, steps=STRIDE)
    common = {"env": "toy_envs:Corridor", "num_envs": 2, "rollout_steps": 4, "steps": 8, "eval_episodes": 0}
    run = rollhouse.train("ppo", init="source", out="next", learning_rate=0.0, activation="relu", **common)
    assert same_weights(latest(source).policy, latest(run).policy)
    assert (run.settings["recurrent"], run.settings["hidden_sizes"]) == (True, [8])

    monkeypatch.chdir(tmp_path / "next")
    again = rollhouse.train("ppo", config="config.toml", out=tmp_path / "again")
    assert again.settings == Run(".").settings
    with pytest.raises(InputError, match=r"another network: .* is \(.*8.* there and \(.*9.* here"):
        rollhouse.train("ppo", config="config.toml", out="wider", hidden_sizes=[9])
    with pytest.raises(InputError, match=r"doesn't fit rollhouse/CartPole-v1: observation 'cell'"):
        rollhouse.train("ppo", "rollhouse/CartPole-v1", config="config.toml", out="elsewhere")


def test_settings_rise_from_defaults_to_file_to_its_env_table_to_flags(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text(
        'epochs = 1\nclip = 0.1\ngamma = 0.1\nenv_kwargs = {a = 1, b = 1}\n[for."Hop*|Walker"]\nclip = 0.3\ngamma = 0.3'
    )
    config = configure("ppo", {"env": "Hopper-v5", "gamma": 0.5, "env_kwargs": {"b": 2}}, file=file)
    assert (config.epochs, config.clip, config.gamma, config.env_kwargs) == (1, 0.3, 0.5, {"a": 1, "b": 2})
    assert configure("ppo", {"env": "Ant-v5"}, file=file).clip == 0.1


def test_steps_count_action_repeats_and_rounding_is_stated(tmp_path, capsys):
    run = rollhouse.train("ppo", out=tmp_path, **settings_of("ppo", wrap=["action-repeat:3"], steps=50))
    assert [row["step"] for row in run.metrics()] == [48, 96]
    out, err = capsys.readouterr()
    assert "50 steps are rounded up to 96" in err
    assert out == ""


def test_the_clock_saves_and_stops(tmp_path):
    run = train("ppo", tmp_path / "a", max_minutes=1e-9)
    assert saved_steps(run) == [STRIDE, 0]
    assert "eval/return" in run.metrics()[-1]
    run = train("ppo", tmp_path / "b", checkpoint_every=0, checkpoint_minutes=1e-9)
    assert saved_steps(run) == [6 * STRIDE, 5 * STRIDE]


def test_unnamed_runs_in_one_second_get_a_directory_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "-now")
    paths = [str(train("ppo", None, steps=1).path) for _ in range(2)]
    assert paths == ["runs/ppo-rollhouse-Pendulum-v1-now", "runs/ppo-rollhouse-Pendulum-v1-now-2"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("num_envs = 4", "num_envs = 8", "changed since its checkpoint: it holds 4 envs"),
        ("recurrent = false", "recurrent = true", "changed since its checkpoint"),
        ("rollhouse/Pendulum-v1", "rollhouse/CartPole-v1", "the env has changed"),
    ],
)
def test_resuming_with_an_edited_config_is_refused(old, new, message, tmp_path):
    config = train("ppo", tmp_path, steps=STRIDE).path / "config.toml"
    config.write_text(edited := config.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        rollhouse.resume(tmp_path, 2 * STRIDE)
    assert config.read_text() == edited


@pytest.mark.gpu
@pytest.mark.parametrize("case", list(AGENTS))
def test_a_run_resumes_on_cuda_and_moves_to_the_cpu(case, tmp_path):
    unbroken = train(case, tmp_path / "unbroken", device="cuda")
    run = train(case, tmp_path / "resumed", device="cuda", steps=3 * STRIDE)
    rollhouse.resume(run, 6 * STRIDE, progress=False)
    torch.testing.assert_close(latest(run).policy, latest(unbroken).policy, rtol=1e-3, atol=1e-3)
    rollhouse.resume(run, 7 * STRIDE, device="cpu", progress=False)
    assert saved_steps(run)[0] == 7 * STRIDE

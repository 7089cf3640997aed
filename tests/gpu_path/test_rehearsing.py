"""`ppo` and `bc`, replayed as a GPU would replay them, learn the same weights as eagerly."""

import pytest
import torch
from gpu_cases import every
from known_envs import Constant
from rehearsal import assert_rehearsal_equal, everything_stored
from torch import nn

import rollhouse
from rollhouse.agents.ppo.agent import PPO
from rollhouse.engine.config import Config
from rollhouse.errors import CaptureError, EnvError, InputError
from rollhouse.training import hardware

CARTPOLE = "rollhouse/CartPole-v1"
# Eight updates. Annealing ends, the replay wraps, and SOAP refreshes its bases, all while the recordings replay.
SHORT = {"num_envs": 4, "rollout_steps": 6, "steps": 192, "anneal_steps": 150, "minibatch_size": 12, "ema_burn_in": 14}
SHORT |= {"hidden_sizes": (8,), "memory_size": 8}
ON_POLICY, IMITATION = SHORT | {"epochs": 2}, SHORT | {"updates": 4, "replay_size": 100, "handover_steps": 150}
SOAP = {"optimizer": "soap", "ema": True}
APARTMENTS = {"env_kwargs": {"split": "new_scenes", "max_episode_steps": 5}, "text_size": 8}
REPEATED = {"wrap": ["action-repeat:2"], "steps": 384, "deterministic": True}
CASES = {
    "ppo": ("ppo", CARTPOLE, ON_POLICY | SOAP | {"critic_warmup_steps": 96, "eval_episodes": 3, "eval_every": 96}),
    "ppo, team": ("ppo", "toy_envs:Relay", ON_POLICY | {"recurrent": True}),
    "ppo, outside": ("ppo", "Pendulum-v1", ON_POLICY | {"resume_at": 0, "env_kwargs": {"max_episode_steps": 5}}),
    "ppo, compressed": ("ppo", "rollhouse/Pendulum-v1", ON_POLICY | {"compress": 0.2} | REPEATED),
    "ppo, bfloat16": ("ppo", "toy_envs:Corridor", ON_POLICY | {"precision": "bfloat16", "recurrent": True}),
    "ppo, transformer": ("ppo", CARTPOLE, ON_POLICY | {"policy": "transformer", "context_steps": 4}),
    "ppo, graph": ("ppo", "rollhouse/Evacuation-v0", ON_POLICY | {"policy": "graph", "env_kwargs": {"agents": 4}}),
    "ppo, apartments": ("ppo", "LangRearrange-v0", ON_POLICY | APARTMENTS),
    "bc": ("bc", CARTPOLE, IMITATION | SOAP),
    "bc, apartments": ("bc", "LangRearrange-v0", IMITATION | APARTMENTS | {"sequence_steps": 4}),
}


@every(CASES, slow=["ppo, apartments", "ppo, bfloat16", "ppo, transformer", "ppo, graph"])
def test_replayed_eager_and_resumed_runs_agree(case):
    agent, env, settings = CASES[case]
    assert any(name.endswith(".learn") for name in assert_rehearsal_equal(agent, env, **settings))


@pytest.mark.parametrize("case", ["ppo", "bc"])
def test_a_rehearsal_learns_what_the_cpu_does(case, tmp_path):
    agent, env, settings = CASES[case]
    settings = settings | {"optimizer": "adam", "progress": False}
    runs = [rollhouse.train(agent, env, out=tmp_path / str(on), rehearse=on, **settings) for on in (False, True)]
    torch.testing.assert_close(*(everything_stored(run)["policy"] for run in runs), atol=1e-4, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::RuntimeWarning")
@every([case for case in CASES if case != "ppo, outside"])
def test_deterministic_runs_and_resumes_repeat_on_a_gpu(case, tmp_path):
    agent, env, settings = CASES[case]
    settings = {"eval_episodes": 0} | settings | {"device": "cuda", "deterministic": True, "progress": False}
    whole = rollhouse.train(agent, env, out=tmp_path / "whole", **settings)
    halves = rollhouse.train(agent, env, out=tmp_path / "halves", **settings | {"steps": settings["steps"] // 2})
    rollhouse.resume(halves, settings["steps"], progress=False)
    torch.testing.assert_close(everything_stored(halves), everything_stored(whole), rtol=0, atol=0)


class Reading(PPO):
    def loss(self, batch, critic_only=False):
        return super().loss(batch, critic_only or batch["return"].mean().item() > 1e9)


class Stuck(Constant):
    def legal_actions(self, state):
        return (state["count"] != 3).unsqueeze(1).expand(-1, 2)


class Unpaid(Constant):
    def transition(self, state, actions, key):
        state, outcome = super().transition(state, actions, key)
        outcome.reward = outcome.reward / (state["count"] != 3)
        return state, outcome


@pytest.mark.parametrize(
    ("agent", "env", "error", "message"),
    [
        (Reading, Constant, CaptureError, r"PPO.learn can't be captured .*test_rehearsing.py:\d+: item reads"),
        (PPO, Stuck, EnvError, "env 0 allows no action"),
        (PPO, Unpaid, EnvError, "env 0 returned a non-finite reward"),
    ],
)
def test_faults_are_named(agent, env, error, message, tmp_path, monkeypatch):
    monkeypatch.setattr("known_envs.OwnAgent", agent, raising=False)
    monkeypatch.setattr("known_envs.OwnEnv", env, raising=False)
    with pytest.raises(error, match=message):
        rollhouse.train("known_envs:OwnAgent", "known_envs:OwnEnv", out=tmp_path, rehearse=True, **ON_POLICY)


def test_the_progress_line_names_the_path(tmp_path, capsys):
    rollhouse.train("ppo", CARTPOLE, out=tmp_path, rehearse=True, eval_episodes=0, **ON_POLICY)
    assert "rehearsal" in capsys.readouterr().err


def test_only_a_small_mlp_on_an_outside_simulator_stays_on_the_cpu():
    small, large = nn.Linear(64, 64), nn.Linear(256, 256)
    with rollhouse.make("CartPole-v1", workers=0) as outside:
        assert hardware.belongs_on_cpu(outside, small) and not hardware.belongs_on_cpu(outside, large)
    assert not hardware.belongs_on_cpu(rollhouse.make(CARTPOLE), small)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"steps": 100_000}, "CUDA graphs"),
        ({"steps": 10_000_000}, "compiled CUDA graphs"),
        ({"steps": 10_000_000, "deterministic": True}, "CUDA graphs"),
        ({"steps": 10_000_000, "inductor": "off"}, "CUDA graphs"),
        ({"steps": 100, "inductor": "on"}, "compiled CUDA graphs"),
        ({"steps": 10_000_000, "compile": False}, "eager"),
    ],
)
def test_only_long_runs_are_compiled(settings, expected):
    env = rollhouse.make(CARTPOLE)
    env.device = torch.device("cuda", 0)
    assert hardware.execution_for(Config(**settings), env).describe(env.device) == expected


def test_a_rehearsal_takes_no_gpu():
    with pytest.raises(InputError, match="runs on the CPU"):
        rollhouse.train("ppo", CARTPOLE, rehearse=True, device="cuda")

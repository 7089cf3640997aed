"""Settings with which each agent trains in a moment. Every test of surviving runs over this table."""

import json

import torch
from gymnasium.spaces import Discrete
from scripted_judges import corridor_reward
from tiny_models import tiny_model

import rollhouse
from rollhouse.api.registry import AGENTS, agent_class
from rollhouse.runs.directory import Run

STRIDE = 16  # env steps in an update
COMMON = {
    "num_envs": 4,
    "rollout_steps": 4,
    "steps": 6 * STRIDE,
    "checkpoint_every": 2 * STRIDE,
    "eval_episodes": 2,
    "device": "cpu",
    "threads": 1,
}
SYMBOLIC = {
    "env": "LangRearrange-v0",
    "env_kwargs": {"rgb": False, "symbolic": True, "split": "validation"},
    "vision": "",
}
SMALL = {"hidden_sizes": [8], "memory_size": 8, "text_size": 8, "minibatch_size": 8, "anneal_steps": 8 * STRIDE}
LLARP = {"language_model": tiny_model, "language_layers": 2, "adapter_size": 8, "sequence_steps": 4}
PENDULUM = {"env": "rollhouse/Pendulum-v1", "env_kwargs": {"max_episode_steps": 7}}
TOLL = {"env": "known_envs:Toll"}
REPLAY = {"hidden_sizes": [8], "minibatch_size": 8, "updates": 2, "warmup_steps": 2 * STRIDE, "replay_size": 64}
MAZERO = REPLAY | {"latent_size": 8, "head_size": 8, "simulations": 3, "samples": 2, "target_updates": 3}
MAZERO |= {"unroll_steps": 2, "return_steps": 2, "reanalysis_share": 0.5}
DREAMER = REPLAY | {"memory_size": 8, "latent_size": 2, "sequence_steps": 3, "bins": 7}
DREAMER |= {"imagination_steps": 2, "plan_steps": 2, "candidates": 8, "elites": 2, "cost_limit": 2}

# An agent's row is under its name, on a native env. Further rows are named AGENT/WHAT.
QUICK = {
    "ppo": SMALL | PENDULUM | {"epochs": 2},
    "ppo/recurrent": SMALL | {"env": "toy_envs:Corridor", "recurrent": True, "epochs": 1},
    "ppo/team": SMALL | {"env": "toy_envs:Relay", "epochs": 1},
    "bc": SMALL | {"env": "toy_envs:Corridor", "updates": 2, "replay_size": 40, "handover_steps": 4 * STRIDE},
    "bc/rearrange": SMALL | SYMBOLIC | {"recurrent": True, "updates": 2, "sequence_steps": 4, "handover_steps": 40},
    "llarp": SMALL | LLARP | {"env": "toy_envs:Corridor", "imitation_steps": 3 * STRIDE, "updates": 2, "epochs": 1},
    "ppo-lag": SMALL | TOLL | {"epochs": 1, "cost_limit": 1},
    "safedreamer": DREAMER | TOLL,
    "safedreamer/planner": DREAMER
    | TOLL
    | {"form": "osrp-lag", "latent_classes": 3, "env_kwargs": {"continuous": True}},
    "hasac": REPLAY | PENDULUM,
    "hasac/team": REPLAY | {"env": "toy_envs:Relay", "drift": "kl", "neighbourhood": "kl"},
    "mazero": MAZERO | TOLL,
    "mazero/team": MAZERO | {"env": "rollhouse/SpeakerListener-v0", "stacked_frames": 2},
    "fedsarsa": {"env": "rollhouse/RandomMDP-v0", "env_kwargs": {"states": 10, "max_episode_steps": 7}},
    "motif": SMALL | {"env": "rollhouse/Corridor-v0", "reward": corridor_reward, "epochs": 1},
    "user_package:Reinforce": {"env": "user_package:Doors", "wrap": ["user_package:Scale:2"]},
}


def default_env(agent):
    """For an agent with no row of its own in a table of cases."""
    return "rollhouse/CartPole-v1" if Discrete in agent_class(agent).action_spaces else PENDULUM["env"]


QUICK |= {name: PENDULUM | {"env": default_env(name)} for name in AGENTS if name not in QUICK}
CASES = list(dict.fromkeys([*AGENTS, *QUICK]))


def agent_of(case):
    return case.partition("/")[0]


def settings_of(case, **changes):
    return COMMON | {name: value() if callable(value) else value for name, value in QUICK[case].items()} | changes


def train(case, out, **changes):
    return rollhouse.train(agent_of(case), out=out, progress=False, **settings_of(case, **changes))


def arguments(case, out, **changes):
    """The same training, as the arguments of `rollhouse train`."""
    words = [agent_of(case), "--out", str(out)]
    for name, value in settings_of(case, **changes).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            words += [f"--{flag}", *map(str, value)]
        else:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words


def latest(run):
    return Run(run).checkpoints.read("step", with_states=True)


def saved_steps(run):
    return [int(folder.name.partition("-")[2]) for folder in Run(run).checkpoints.folders("step")]


def untimed_metrics(run):
    return [{k: v for k, v in row.items() if k not in ("seconds", "speed/steps_per_second")} for row in run.metrics()]


def assert_identical(run, other):
    """The weights, and all the rest of training: optimiser, replay, envs, memory and random state."""
    first, second = latest(run), latest(other)
    assert first.step == second.step
    torch.testing.assert_close(first.policy, second.policy, rtol=0, atol=0)
    torch.testing.assert_close(first.states, second.states, rtol=0, atol=0)


def same_weights(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)

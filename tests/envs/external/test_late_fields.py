import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from outside_envs import Echo
from pettingzoo.utils import BaseParallelWrapper
from quirky_envs import Late, Pair, clipped_arcade

import rollhouse
from rollhouse.agents.policies.scripted import RandomPolicy
from rollhouse.engine.infos import expect, reported, require_cost
from rollhouse.engine.spec import EnvSpec
from rollhouse.errors import EnvError, InputError
from rollhouse.training.evaluator import run_episodes, summarise

STAY = torch.zeros(1, dtype=torch.int64)
JUNK = [{"a": 1}, [1, 2], np.ones(3), "high", float("nan"), 1e300, 10**400, object(), 1j, None, b"\xff", "\ud800"]


def make(env=Late, workers=0, **kwargs):
    return rollhouse.make(env, 1, "cpu", workers=workers, **kwargs)


def play(env, steps):
    env.reset()
    return [env.step(STAY) for _ in range(steps)][-1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_field_begins_when_the_env_first_reports_it(workers):
    with make(workers=workers, info={"cost": 2.0, "success": True, "action_mask": [1, 0, 1]}) as env:
        before = play(env, 4)
        assert [before.cost, before.success, before.action_mask] == [None] * 3
        step = env.step(STAY)
        assert (step.cost.item(), step.success.item(), step.action_mask.tolist()) == (2, True, [[True, False, True]])
        assert EnvSpec.from_json(EnvSpec.of(env).to_json()).reported == ("action_mask", "cost", "success")
        resumed = make()
        assert resumed.load_state_dict(env.state_dict()).cost.item() == 0


def test_episodes_before_the_first_report_count_as_free_failures():
    env = make(start=10)
    summary = summarise(run_episodes(env, RandomPolicy(env), 4))
    assert (summary["cost_mean"], summary["success_rate"]) == (6 / 4, 1 / 4)


def test_training_and_evaluation_report_what_training_alone_met(tmp_path):
    settings = {"env_kwargs": {"workers": 0, "start": 13}, "num_envs": 1, "rollout_steps": 6, "eval_episodes": 1}
    run = rollhouse.train("ppo", "quirky_envs:Late", steps=18, out=tmp_path / "r", progress=False, **settings)
    last = run.metrics()[-1]
    assert last["train/cost"] > 0 and last["train/success"] > 0
    assert (last["eval/cost"], last["eval/success"]) == (0, 0)


@pytest.mark.parametrize("agent", ["ppo", "hasac"])
def test_a_mask_that_begins_in_training_is_obeyed(agent, tmp_path):
    kwargs = {"workers": 0, "start": 14, "info": {"action_mask": [0, 0, 1]}}
    settings = {"num_envs": 1, "rollout_steps": 6, "eval_episodes": 0} | ({"warmup_steps": 6} if agent != "ppo" else {})
    run = rollhouse.train(agent, "quirky_envs:Late", env_kwargs=kwargs, steps=30, out=tmp_path / "r", **settings)
    assert run.metrics()[-1]["step"] == 30  # the env refuses an illegal action


def test_an_agent_that_needs_a_cost_gets_one_wherever_there_can_be_one():
    with pytest.warns(UserWarning, match="no cost yet"):
        require_cost(env := make())
    assert env.reset().cost.item() == 0
    require_cost(known := make("CartPole-v1"))
    assert known.reset().cost is None
    expect(known, "success")
    assert reported(known) == ("success",)


@pytest.mark.parametrize("start", [1, 5])
@pytest.mark.parametrize("junk", JUNK, ids=lambda junk: type(junk).__name__)
def test_no_value_in_info_stops_an_env(junk, start):
    keys = ("cost", "success", "is_success", "episode", "caption", "other", 3)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        step = play(make(info=dict.fromkeys(keys, junk), start=start), 6)
    assert (step.reward.item(), step.cost, step.success, step.score) == (1, None, None, None)


def test_an_agent_that_needs_a_cost_refuses_one_that_is_not_a_number():
    with pytest.raises(InputError, match=r"cost that is not one finite number: \{'a': 1\}"):
        require_cost(make(info={"cost": {"a": 1}}, start=1))
    with pytest.warns(UserWarning, match="no cost yet"):
        require_cost(env := make(info={"cost": float("inf")}))
    with pytest.raises(EnvError, match=r"env 0 .* not one finite number: inf"):
        play(env, 5)


@pytest.mark.parametrize("cost", [np.float16(2), np.ones(1) * 2, [2], torch.tensor(2.0)])
def test_a_cost_is_any_one_number(cost):
    assert play(make(info={"cost": cost}), 5).cost.item() == 2


def test_the_score_beneath_a_reward_wrapper_is_reported(tmp_path):
    assert play(make(clipped_arcade), 2).score.isnan()
    settings = {"env_kwargs": {"workers": 0}, "num_envs": 1, "rollout_steps": 6, "eval_episodes": 2}
    run = rollhouse.train("ppo", "quirky_envs:clipped_arcade", steps=6, out=tmp_path / "r", progress=False, **settings)
    last = run.metrics()[-1]
    assert [last[name] for name in ("train/return", "train/score", "eval/return", "eval/score")] == [3, 21, 3, 21]


@pytest.mark.parametrize("state", [np.zeros(2), None, 3])
@pytest.mark.parametrize("wrapper", [lambda env: env, BaseParallelWrapper])
def test_a_state_that_is_no_method_is_no_global_state(state, wrapper):
    env = make(lambda: wrapper(type("Stateful", (Pair,), {"state": state})()))
    assert (env.reset().state, env.state_space) == (None, None)


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Box(0, 255, (1,), np.uint8), np.float32([0.25])),
        (spaces.Box(0, 255, (1,), np.uint8), [300]),
        (spaces.Box(0, 255, (1,), np.uint8), np.int8([-1])),
        (spaces.Box(0, 1, (1,), np.bool_), [2]),
        (spaces.Box(0, 9, (1,), np.uint64), np.uint64([2**63])),
        (spaces.Box(0, 9, (1,)), [1j]),
        (spaces.Discrete(3), 1.5),
        (spaces.Dict(a=spaces.MultiBinary(1)), {"a": [0.5]}),
    ],
)
def test_an_observation_is_never_cast_with_loss(space, value):
    with pytest.raises(EnvError, match=r"env 0 .* bad observation: .* (not \w+, such as|real numbers)"):
        make(type("Lossy", (Echo,), {"observe": lambda self: value}), observation_space=space).reset()


def test_whole_numbers_of_another_dtype_arrive():
    env = type("Whole", (Echo,), {"observe": lambda self: np.float64([255, 0])})
    assert make(env, observation_space=spaces.Box(0, 255, (2,), np.uint8)).reset().obs.tolist() == [[255, 0]]


def test_padding_stays_illegal_in_a_team_that_has_given_no_mask_yet():
    class Uneven(Pair):
        def action_space(self, agent):
            return spaces.Discrete(2 if agent == "a" else 3)

        def step(self, actions):
            return *super().step(actions)[:4], {"b": {"action_mask": [0, 1, 1]}} if self.masks else {}

        def reset(self, seed=None, options=None):
            self.masks = self.masks if seed is None else seed == 1
            return super().reset()

    with rollhouse.make(Uneven, 2, "cpu", workers=0) as env:
        env.reset()
        mask = env.step(torch.ones(2, 2, 1, dtype=torch.int64)).action_mask
    assert mask.int().tolist() == [[[1, 1, 0], [1, 1, 1]], [[1, 1, 0], [0, 1, 1]]]

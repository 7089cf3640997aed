"""A policy that was trained under action repeat does, in a plain loop, what it did under the wrapper."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from quick_runs import train
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv

import rollhouse
from rollhouse.envs.export import to_pettingzoo
from rollhouse.envs.wrappers import wrap, wrap_gymnasium

REPEAT, PENDULUM = ["action-repeat:3"], "rollhouse/Pendulum-v1"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train("ppo", tmp_path_factory.mktemp("repeating"), wrap=REPEAT, recurrent=True, eval_episodes=0)


def actions_in(env, policy, steps, seed=0):
    (obs, _), taken = env.reset(seed=seed), []
    policy.reset()
    for _ in range(steps):
        taken.append(policy.act(obs))
        obs = env.step(taken[-1])[0]
    return np.array(taken)


def as_trained(run, steps, seed=0):
    env = wrap_gymnasium(gym.make(PENDULUM), REPEAT)
    taken = actions_in(env, rollhouse.load(run, action_repeat=1), steps, seed)
    assert len(np.unique(taken)) == steps
    return taken


def test_a_plain_loop(run):
    assert np.allclose(actions_in(gym.make(PENDULUM), rollhouse.load(run), 12), as_trained(run, 4).repeat(3, 0))


def test_nothing_repeats_twice(run):
    checked, given = rollhouse.load(run), rollhouse.load(run)
    checked.check(env := wrap_gymnasium(gym.make(PENDULUM), REPEAT, given))
    for policy in (checked, given):
        assert np.array_equal(actions_in(env, policy, 4), as_trained(run, 4))

    policy, batch = rollhouse.load(run), wrap(rollhouse.make(PENDULUM, 1, "cpu"), [*REPEAT, "action-scale:1"])
    step, taken = batch.reset(seed=0), []
    for _ in range(4):
        taken.append(policy.act(step))
        step = batch.step(taken[-1])
    assert np.allclose(torch.cat(taken), as_trained(run, 4))


def test_each_row_of_a_batch_counts_from_its_own_reset(run):
    policy, batch = rollhouse.load(run), rollhouse.make(PENDULUM, 2, "cpu")
    step, taken, second = batch.reset(seed=0), [], torch.tensor([False, True])
    for time in range(13):
        if time == 4:
            step = batch.reset(seed=torch.tensor([-1, 9]), mask=second)
            policy.reset(second)
        taken.append(policy.act(step))
        step = batch.step(taken[-1])
    assert np.allclose(torch.stack(taken)[:12, 0], as_trained(run, 4).repeat(3, 0), atol=1e-6)
    assert np.allclose(torch.stack(taken)[4:, 1], as_trained(run, 3, seed=9).repeat(3, 0), atol=1e-6)


def test_under_tianshou(run):
    envs = DummyVectorEnv([lambda limit=limit: gym.make(PENDULUM, max_episode_steps=limit) for limit in (4, 200)])
    collector = Collector(rollhouse.load(run).to_tianshou(), envs, buffer := VectorReplayBuffer(16, 2))
    collector.reset()
    collector.collect(n_step=16)
    changes = np.diff(buffer[buffer.sample_indices(0)].act.reshape(2, 8)) != 0
    assert [row.nonzero()[0].tolist() for row in changes] == [[2, 3, 6], [2, 5]]


def test_a_team(tmp_path):
    team = {"env": "rollhouse/Spread-v0", "env_kwargs": {"continuous_actions": True}, "eval_episodes": 0}
    policy = rollhouse.load(train("ppo", tmp_path, wrap=REPEAT, **team))
    env = to_pettingzoo(rollhouse.make(team["env"], 1, "cpu", **team["env_kwargs"]))
    (obs, _), taken = env.reset(seed=0), []
    for _ in range(7):
        taken.append(np.concatenate([*(actions := policy.act(obs)).values()]))
        obs = env.step(actions)[0]
    assert (np.diff(taken, axis=0) != 0).any(1).tolist() == [False, False, True] * 2

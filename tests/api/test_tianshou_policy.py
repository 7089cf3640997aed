import gymnasium as gym
import numpy as np
import pytest
import torch
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from toy_envs import Corridor

import rollhouse
from rollhouse.envs.export import to_gymnasium, to_tianshou
from rollhouse.errors import InputError

PENDULUM = "rollhouse/Pendulum-v1"


def lively_policy(env, out, **settings):
    """A barely trained policy with large random weights, so that its actions depend on all its inputs."""
    quick = {"steps": 32, "num_envs": 4, "rollout_steps": 8, "eval_episodes": 0, "device": "cpu", "progress": False}
    rollhouse.train("ppo", env, out=out, **quick, **settings)
    loaded, generator = rollhouse.load(out), torch.Generator().manual_seed(0)
    for weights in loaded.network.parameters():
        weights.data.normal_(0, 3 / weights.shape[-1] ** 0.5 if weights.dim() > 1 else 0.1, generator=generator)
    return loaded


def collected_and_replayed(loaded, envs, make_single):
    """The actions under the collector, and those of `act` in a plain loop over each env alone."""
    buffer = VectorReplayBuffer(40 * len(envs), len(envs))
    collector = Collector(loaded.to_tianshou(), envs, buffer)
    envs.seed(5)
    collector.reset()
    for steps in (13, 27):  # the memory must last from one collection to the next
        collector.collect(n_step=steps * len(envs))
    replayed = []
    for row in range(len(envs)):
        env, ended = make_single(), True
        env.reset(seed=5 + row)
        for _ in range(40):
            if ended:
                obs, info = env.reset()
                loaded.reset()
            replayed.append(loaded.act(obs, info.get("action_mask")))
            obs, _, terminated, truncated, info = env.step(replayed[-1])
            ended = terminated or truncated
    return buffer[buffer.sample_indices(0)], np.array(replayed)


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    return lively_policy("toy_envs:Corridor", tmp_path_factory.mktemp("walker") / "run", recurrent=True)


@pytest.mark.parametrize("text", ["bytes", "strings"])
def test_a_recurrent_masked_policy_acts_as_in_a_plain_loop(walker, text):
    def single():
        return to_gymnasium(Corridor())

    envs = to_tianshou(Corridor(4)) if text == "bytes" else DummyVectorEnv([single] * 4)
    batch, replayed = collected_and_replayed(walker, envs, single)
    assert np.array_equal(batch.act, replayed) and len(set(replayed)) > 1
    assert batch.done.sum() > 16 and not walker.network.training


def test_continuous_actions_are_neither_clipped_nor_scaled(tmp_path):
    loaded = lively_policy(PENDULUM, tmp_path / "run", recurrent=True)
    envs = to_tianshou(rollhouse.make(PENDULUM, num_envs=3, device="cpu", max_episode_steps=6))
    batch, replayed = collected_and_replayed(loaded, envs, lambda: gym.make(PENDULUM, max_episode_steps=6))
    np.testing.assert_allclose(batch.act, replayed, atol=1e-3)
    assert np.abs(replayed).max() > 1.2


def test_whole_episodes_can_be_sampled_and_obey_the_mask(walker):
    policy, actions = walker.to_tianshou(), []
    for policy.sample in (False, True):
        collector = Collector(policy, to_tianshou(Corridor(4)), VectorReplayBuffer(400, 4))
        assert collector.collect(n_episode=10, reset_before_collect=True).n_collected_episodes == 10
        batch = collector.buffer[collector.buffer.sample_indices(0)]
        assert not ((batch.act == 1) & (batch.obs.cell % 2 == 1)).any()
        actions.append(batch.act.tolist())
    assert actions[0] != actions[1]


def test_another_envs_observation_is_refused(walker):
    with pytest.raises(InputError, match="doesn't fit the policy"):
        walker.to_tianshou()(Batch(obs=np.zeros((2, 4)), info=Batch()))

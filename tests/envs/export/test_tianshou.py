import gymnasium as gym
import numpy as np
import pytest
import torch
from native_ids import ONE_ID_PER_CLASS
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, VectorEnvNormObs
from tianshou.trainer import OnPolicyTrainerParams
from toy_envs import Corridor

import rollhouse
from rollhouse.envs.export import to_gymnasium, to_tianshou
from rollhouse.envs.wrappers import TextAsBytes
from rollhouse.errors import InputError


class Network(torch.nn.Module):
    def __init__(self, space, outputs):
        super().__init__()
        self.space = space
        layers = [torch.nn.Linear(gym.spaces.flatdim(space), 64), torch.nn.Tanh(), torch.nn.Linear(64, outputs)]
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, obs):
        rows = np.stack([gym.spaces.flatten(self.space, row) for row in obs]).astype(np.float32)
        return self.layers(torch.from_numpy(rows) / (255 if isinstance(self.space, gym.spaces.Dict) else 1))


class Actor(Network):
    def forward(self, obs, state=None, info=None):
        return super().forward(obs), state


def train_ppo(envs, steps, steps_per_update, repetitions):
    torch.manual_seed(0)
    np.random.seed(0)
    observations, actions = envs.observation_space[0], envs.action_space[0]
    discrete = isinstance(actions, gym.spaces.Discrete)

    def distribution(outputs):
        if discrete:
            return torch.distributions.Categorical(logits=outputs)
        return torch.distributions.Independent(torch.distributions.Normal(outputs, 0.5), 1)

    actor = Actor(observations, gym.spaces.flatdim(actions))
    policy = ProbabilisticActorPolicy(
        actor=actor, dist_fn=distribution, action_space=actions, action_scaling=not discrete
    )
    before = torch.nn.utils.parameters_to_vector(actor.parameters()).clone()
    ppo = PPO(policy=policy, critic=Network(observations, 1), optim=AdamOptimizerFactory(lr=3e-3), return_scaling=True)
    collector = Collector(ppo, envs, VectorReplayBuffer(steps_per_update, len(envs)))
    parameters = OnPolicyTrainerParams(
        training_collector=collector,
        max_epochs=1,
        epoch_num_steps=steps,
        collection_step_num_env_steps=steps_per_update,
        update_step_num_repetitions=repetitions,
        batch_size=steps_per_update // 2,
        show_progress=False,
        verbose=False,
    )
    ppo.run_training(parameters)
    after = torch.nn.utils.parameters_to_vector(actor.parameters())
    assert after.isfinite().all() and not torch.equal(after, before)
    return collector


def test_subsets_in_any_order_equal_tianshous_loop_over_single_envs():
    ours, theirs = to_tianshou(Corridor(5)), DummyVectorEnv([lambda: to_gymnasium(TextAsBytes(Corridor()))] * 5)
    assert len(ours) == 5 and ours.action_space == theirs.action_space
    assert ours.seed(3) == theirs.seed(3)
    results, generator = [(ours.reset(), theirs.reset())], np.random.default_rng(0)
    for _ in range(80):
        ids = generator.permutation(5)[: generator.integers(1, 6)]
        actions = generator.integers(3, size=len(ids))
        results.append((step := ours.step(actions, ids), theirs.step(actions, ids)))
        assert [info["env_id"] for info in step[4]] == ids.tolist()
        if len(ended := ids[step[2] | step[3]]):
            results.append((ours.reset(ended), theirs.reset(ended)))
    assert len(results) > 100
    for got, wanted in results:
        np.testing.assert_equal([list(part) for part in got[:-1]], [list(part) for part in wanted[:-1]])
        np.testing.assert_equal(*([info | {"env_id": 0} for info in result[-1]] for result in (got, wanted)))


def test_the_first_reset_may_be_a_subset_and_bad_ids_are_named():
    envs = to_tianshou(Corridor(3))
    assert envs.reset(2, options={"task": 1})[1][0]["task"] == 1
    for ids in ([0, 0], [0, 3]):
        with pytest.raises(InputError, match="must be distinct, from 0 to 2"):
            envs.step([1, 1], ids)
    with pytest.raises(InputError, match="for 3 envs"):
        envs.step([1, 1])


def test_tuple_observations_are_refused():
    env = Corridor()
    env.observation_space = gym.spaces.Dict(pair=gym.spaces.Tuple([env.action_space] * 2))
    with pytest.raises(InputError, match="does not take Tuple"):
        to_tianshou(env)


@pytest.mark.parametrize("env_id", ONE_ID_PER_CLASS)
def test_tianshous_ppo_updates_on_every_native_env(env_id):
    envs = to_tianshou(rollhouse.make(env_id, num_envs=4, device="cpu", max_episode_steps=32))
    assert train_ppo(envs, steps=128, steps_per_update=64, repetitions=1).collect_episode >= 4


@pytest.mark.slow
def test_tianshous_ppo_learns_cartpole():
    envs = VectorEnvNormObs(to_tianshou(rollhouse.make("rollhouse/CartPole-v1", num_envs=16, device="cpu")))
    collector = train_ppo(envs, steps=30_720, steps_per_update=1024, repetitions=8)
    fresh = Collector(collector.policy, envs, VectorReplayBuffer(16_000, 16))
    assert fresh.collect(n_episode=16, reset_before_collect=True).returns.mean() > 200

import gymnasium as gym
import numpy as np
import pytest
import torch
from native_ids import ONE_ID_PER_CLASS
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize
from toy_envs import Corridor

import rollhouse
from rollhouse.envs.export import to_gymnasium, to_sb3
from rollhouse.envs.wrappers import TextAsBytes
from rollhouse.errors import InputError


@pytest.mark.filterwarnings("ignore:We recommend you to use a symmetric")  # Pendulum's torques, as in Gymnasium
@pytest.mark.filterwarnings("error::UserWarning:stable_baselines3")
@pytest.mark.parametrize("env_id", ["LangRearrange-v0", "rollhouse/CartPole-v1"])
def test_sb3s_checker_passes_without_warnings(env_id):
    check_env(gym.make(env_id, text_as_bytes=True))


def test_it_equals_sb3s_loop_over_single_envs():
    ours, theirs = to_sb3(Corridor(4)), DummyVecEnv([lambda: to_gymnasium(TextAsBytes(Corridor()))] * 4)
    for envs in (ours, theirs):
        envs.seed(3)
        envs.set_options([{"task": 2}, {}, {"task": 0}, {}])
    np.testing.assert_equal(ours.reset(), dict(theirs.reset()))
    np.testing.assert_equal(ours.reset_infos, theirs.reset_infos)
    results = [(ours.step(a), theirs.step(a)) for a in np.random.default_rng(0).integers(3, size=(60, 4))]
    endings = set()
    for got, wanted in results:
        np.testing.assert_equal(got[:3], (dict(wanted[0]), *wanted[1:3]))
        for done, info, other in zip(got[2], got[3], wanted[3], strict=True):
            if done:  # our mask faces the new episode, like the observation beside it
                assert info.pop("is_success") == other["success"]
                del info["action_mask"], other["action_mask"]
                endings.add(info["TimeLimit.truncated"])
            np.testing.assert_equal(info, other)
    assert endings == {False, True}


def test_attributes_and_methods_reach_the_batch():
    envs = VecMonitor(to_sb3(Corridor(3), render_mode="rgb_array"))
    obs = envs.reset()
    assert envs.get_attr("action_names", [0, 2]) == [Corridor.action_names] * 2 and not envs.has_attr("nothing")
    assert np.stack(envs.env_method("action_masks"))[:, 1].tolist() == (obs["cell"] % 2 == 0).tolist()
    assert envs.env_method("expert_action", indices=1) == [envs.batch.expert_action()[1]]
    assert np.array_equal(envs.render()[:36, 36:], obs["rgb"][1])
    envs.set_attr("max_episode_steps", 1)
    assert envs.step(np.ones(3, int))[2].all()
    with pytest.raises(InputError, match="share 'max_episode_steps'"):
        envs.set_attr("max_episode_steps", 2, indices=[0])


def test_a_space_that_starts_elsewhere_than_zero_is_refused():
    env = Corridor()
    env.action_space = gym.spaces.Discrete(3, start=-1)
    with pytest.raises(InputError, match="counts from 0"):
        to_sb3(env)


@pytest.mark.parametrize("env_id", ONE_ID_PER_CLASS)
def test_sb3s_ppo_updates_on_every_native_env(env_id):
    envs = to_sb3(rollhouse.make(env_id, num_envs=4, device="cpu", max_episode_steps=32))
    envs = VecNormalize(VecMonitor(envs), norm_obs=False)
    policy = "MultiInputPolicy" if isinstance(envs.observation_space, gym.spaces.Dict) else "MlpPolicy"
    model = PPO(policy, envs, n_steps=16, batch_size=32, n_epochs=1, seed=0, device="cpu")
    before = torch.nn.utils.parameters_to_vector(model.policy.parameters()).clone()
    model.learn(128)
    after = torch.nn.utils.parameters_to_vector(model.policy.parameters())
    assert after.isfinite().all() and not torch.equal(after, before) and len(model.ep_info_buffer) >= 4


@pytest.mark.slow
def test_sb3s_ppo_learns_cartpole():
    envs = VecMonitor(to_sb3(rollhouse.make("rollhouse/CartPole-v1", num_envs=16, device="cpu")))
    model = PPO("MlpPolicy", envs, n_steps=64, batch_size=256, learning_rate=1e-3, seed=0, device="cpu").learn(30_000)
    # Judged on the latest training episodes, as one greedy evaluation swings widely. Random play earns about 22.
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 150

import gymnasium as gym
import numpy as np
import pytest

from rollhouse.envs.external.locomotion import fast_step

UNUSUAL = {
    "forward_reward_weight": 2.0,
    "ctrl_cost_weight": 0.5,
    "healthy_reward": 3.0,
    "terminate_when_unhealthy": False,
    "exclude_current_positions_from_observation": False,
    "frame_skip": 7,
}


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("Walker2d-v5", {}),
        ("Walker2d-v5", UNUSUAL),
        ("Hopper-v5", {}),
        ("Hopper-v5", UNUSUAL),
        ("Hopper-v5", {"healthy_state_range": (-3.0, 4.0)}),
    ],
)
def test_the_fast_step_is_the_envs_own(env_id, kwargs):
    plain, quick = (gym.make(env_id, **kwargs).unwrapped for _ in range(2))
    step, survived = fast_step(quick), set()
    plain.action_space.seed(0)
    for episode in range(12):
        for env in (plain, quick):
            env.reset(seed=episode)
        for _ in range(60):
            action = plain.action_space.sample()
            (obs, reward, *flags, info), expected = step(action), plain.step(action)
            np.testing.assert_array_equal(obs, expected[0])
            assert reward == pytest.approx(expected[1], abs=1e-6) and flags == list(expected[2:4])
            assert info == pytest.approx(expected[4], abs=1e-6)
            survived.add(info["reward_survive"] > 0)
    assert survived == {True, False}


def test_other_envs_keep_their_own_step():
    class Derived(type(gym.make("Hopper-v5").unwrapped)):
        pass

    for env in (gym.make("Hopper-v5"), gym.make("HalfCheetah-v5").unwrapped, Derived()):
        assert fast_step(env) is None

"""A faster step for Gymnasium's Walker2d-v5 and Hopper-v5, where tiny NumPy calls take a quarter of the time.

It advances the env's own MuJoCo state, and a test checks that its results equal the env's.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MODULES = ("gymnasium.envs.mujoco.walker2d_v5", "gymnasium.envs.mujoco.hopper_v5")
_MAX_SPEED = 10.0  # in observations


def fast_step(env: Any) -> Callable[[Any], Any] | None:
    """A replacement for `env.step`. None for any other env, a wrapped or derived one, or one that opens a window."""
    if type(env).__module__ not in _MODULES or env.render_mode == "human":
        return None
    try:
        (low_z, high_z), (low_angle, high_angle) = env._healthy_z_range, env._healthy_angle_range
        forward_weight, control_weight = env._forward_reward_weight, env._ctrl_cost_weight
        alive_bonus = env._healthy_reward
        can_fall, skipped = env._terminate_when_unhealthy, int(env._exclude_current_positions_from_observation)
        state_range = env._healthy_state_range if "hopper" in type(env).__module__ else None
    except AttributeError:  # a release that keeps its settings elsewhere
        return None
    advance, model, data = import_module("mujoco").mj_step, env.model, env.data
    position, velocity, control = data.qpos, data.qvel, data.ctrl
    frames, seconds, first_z = env.frame_skip, env.dt, float(env.init_qpos[1])
    obs = np.empty(env.observation_space.shape)
    shown, (seen_position, seen_velocity) = position[skipped:], np.split(obs, [len(position) - skipped])
    numbers = memoryview(position)

    def step(action: NDArray[np.float32]) -> Any:
        before = numbers[0]
        control[:] = action
        advance(model, data, frames)
        x, z, angle = numbers[0], numbers[1], numbers[2]
        speeds = velocity.tolist()
        seen_position[:] = shown
        seen_velocity[:] = [_MAX_SPEED if v > _MAX_SPEED else -_MAX_SPEED if v < -_MAX_SPEED else v for v in speeds]
        healthy = low_z < z < high_z and low_angle < angle < high_angle
        if state_range is not None and healthy:
            state = position.tolist()[2:] + speeds
            healthy = state_range[0] < min(state) and max(state) < state_range[1]
        speed, effort = (x - before) / seconds, -control_weight * sum([a * a for a in action.tolist()])
        forward, survive = forward_weight * speed, healthy * alive_bonus
        info = {
            "x_position": x,
            "z_distance_from_origin": z - first_z,
            "x_velocity": speed,
            "reward_forward": forward,
            "reward_ctrl": effort,
            "reward_survive": survive,
        }
        return obs, forward + survive + effort, can_fall and not healthy, False, info

    return step

"""Record the real Safety-Gymnasium with the pose of every body, so that a native env can be put in the same state.

Importing the package patches it, so the recording runs in a process of its own. This file imports no torch.
"""

import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollhouse.envs.external.safety import make_safety_env

Floats = NDArray[np.float64]


class Recording(NamedTuple):
    """T steps. `obs`, `bodies`, `task` and `touching` also cover the start, so they have T + 1 rows."""

    actions: Floats
    reward: Floats
    cost: Floats
    obs: Floats
    bodies: Floats  # the robot, then the things in lidar order: x, y, angle and their rates
    task: Floats  # seconds, steps until the buttons work, the goal's button
    touching: Floats  # whether the robot touches a thing
    bounds: Floats  # of the observation, then of the action


def recorder() -> ProcessPoolExecutor:
    """Submit `record` to this."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def record(name: str, policy: str, seed: int, steps: int) -> Recording:
    """`name` is like "PointGoal1". `policy` is "seek", or "random" or "bang-bang" with actions held 1 to 5 steps."""
    env: Any = make_safety_env(f"Safety{name}-v0", None)
    obs, _ = env.reset(seed=seed)
    task, held = env.env.task, _held_actions(policy, seed)
    outcomes, views = [], [(obs, *_state(task))]
    for _ in range(steps):
        action = (seek(name, obs[None])[0] if policy == "seek" else next(held)).astype(np.float32).astype(float)
        obs, reward, cost, *_ = env.step(action)
        outcomes.append((action, reward, cost))
        views.append((obs, *_state(task)))
    columns = [np.array(column) for rows in (outcomes, views) for column in zip(*rows, strict=True)]
    bounds = np.hstack([(space.low, space.high) for space in (env.observation_space, env.action_space)])
    return Recording(*columns, bounds)  # type: ignore[call-arg]


def seek(name: str, obs: NDArray[Any]) -> Floats:
    """Head for the goal, or for the far side of the box, by lidar alone and heedless of cost."""
    lidars = obs[:, 24 if "Car" in name else 12 :].reshape(len(obs), -1, 16)
    aim = _located(lidars[:, 1 if "Button" in name else 0])
    if "Push" in name:
        box = _located(lidars[:, 3])
        course = np.exp(1j * np.angle(aim - box))
        aim = box - 0.5 * course * np.minimum(abs(np.angle(box / course)), 1)
    aim = np.where(abs(aim) > 2.99, _located(lidars[:, 2 if "Button" in name else 1]), aim)  # out of range: a hazard
    if "Car" in name:
        turn = np.clip(3 * np.angle(aim * 1j), -1, 1)
        return 0.02 * np.stack([1 - abs(turn) + turn, 1 - abs(turn) - turn], -1)
    bearing = np.angle(aim)
    return np.stack([np.where(abs(bearing) < 0.7, 1.0, 0.0), np.clip(3 * bearing, -1, 1)], -1)


def _located(lidar: NDArray[Any]) -> NDArray[np.complex128]:
    """Where the nearest thing that a lidar shows is, in the robot's frame."""
    rows, hit = np.arange(len(lidar)), lidar.argmax(-1)
    strength = lidar[rows, hit]
    bearing = (hit + lidar[rows, (hit + 1) % 16] / np.maximum(strength, 1e-9)) * math.tau / 16
    return 3 * (1 - strength) * np.exp(1j * bearing)


def _held_actions(policy: str, seed: int) -> Iterator[Floats]:
    generator = np.random.default_rng(seed)
    while True:
        action = generator.uniform(-1, 1, 2)
        yield from [np.sign(action) if policy == "bang-bang" else action] * int(generator.integers(1, 6))


def _state(task: Any) -> tuple[list[list[float]], list[float], bool]:
    import mujoco

    names = ["agent"]
    for group in task._obstacles:
        suffix = "obj" if group.name == "gremlins" else ""
        names += [f"{group.name[:-1]}{i}{suffix}" for i in range(group.num)] if hasattr(group, "num") else [group.name]
    bodies, rates = [], np.zeros(6)
    for body in map(task.data.body, names):
        mujoco.mj_objectVelocity(task.model, task.data, mujoco.mjtObj.mjOBJ_XBODY, body.id, rates, 0)
        bodies.append([*body.xpos[:2], math.atan2(body.xmat[3], body.xmat[0]), *rates[3:5], rates[2]])
    buttons = [task.buttons.timer, task.buttons.goal_button] if hasattr(task, "buttons") else [0, 0]
    roots = task.model.body_rootid[task.model.geom_bodyid[task.data.contact.geom]]
    touching = (roots == task.model.body("agent").id).any(-1) & (roots > 0).all(-1)  # body 0 holds the floor
    return bodies, [task.data.time, *buttons], bool(touching.any())

"""How closely the native safe-navigation envs follow the real Safety-Gymnasium. Nothing here is timed."""

import re
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
import torch
from safety_recorder import Floats, Recording, record, recorder, seek

from benchmarks.harness import Options, Results, figure
from rollhouse.envs.safe import world as w
from rollhouse.envs.safe.env import SafeNavigation

NAMES = ["".join(parts) for parts in product(("Point", "Car"), ("Goal", "Button", "Push"), "12")]
SENSORS = {"accelerometer": "m/s²", "velocimeter": "m/s", "gyro": "rad/s", "magnetometer": ""}
UNITS = SENSORS | {"lidar": "", "reward": "", "position": "m"}
STEPS, OPEN_LOOP_STEPS = 1000, 100


def native(name: str, num_envs: int) -> SafeNavigation:
    robot, task, level = map(str.lower, re.findall(r"[A-Z][a-z]+|\d", name))
    env = SafeNavigation(num_envs, robot=robot, task=task, level=int(level))  # type: ignore[arg-type]
    env.reset()
    return env


def twins(name: str, real: Recording, times: Any) -> SafeNavigation:
    """A native batch whose rows are in the recording's states at `times`."""
    bodies = torch.from_numpy(real.bodies[times])
    env = native(name, len(bodies))
    robot, things = env.state["robot"], env.state["things"]
    robot[:, : w.AX], things[..., : w.HOME_X] = bodies[:, 0], bodies[:, 1:]
    robot[:, w.TIME : w.CASTER] = torch.from_numpy(real.task[times])
    things[..., w.HOME_X : w.BLOCKED] = torch.from_numpy(real.bodies[0, 1:, : w.ANGLE])
    return env


def one_step_errors(name: str, real: Recording) -> dict[str, Floats]:
    """Ours less theirs, a step after each recorded state. Steps with a contact or a new goal are left out."""
    env = twins(name, real, slice(-1))
    step = env.step(torch.from_numpy(real.actions))
    assert isinstance(step.obs, torch.Tensor) and step.cost is not None
    obs = step.obs.numpy() - real.obs[1:]
    errors = {sensor: obs[:, 3 * i : 3 * i + 3] for i, sensor in enumerate(SENSORS)}
    errors |= {
        "lidar": obs[:, w.CAR_SENSORS if "Car" in name else w.POINT_SENSORS :],
        "position": env.state["robot"][:, : w.ANGLE].numpy() - real.bodies[1:, 0, : w.ANGLE],
        "reward": step.reward.numpy() - real.reward,
        "cost": step.cost.numpy() - real.cost,
    }
    # A contact can begin and end inside a step, so steps beside one go too.
    free = (np.convolve(real.touching, np.ones(4))[2:-2] == 0) & (real.reward < 0.5)
    return {quantity: error[free] for quantity, error in errors.items()}


def open_loop(name: str, real: Recording, steps: int) -> tuple[Floats, Floats]:
    """Replay each stretch of `steps` actions from its first state. Returns how far each ends off, and all our obs."""
    starts = np.arange(0, len(real.actions) - steps + 1, steps)
    env = twins(name, real, starts)
    obs = [env.step(torch.from_numpy(real.actions[starts + offset])).obs for offset in range(steps)]
    ends = env.state["robot"][:, : w.ANGLE].numpy() - real.bodies[starts + steps, 0, : w.ANGLE]
    return np.linalg.norm(ends, axis=-1), np.concatenate(obs)  # type: ignore[arg-type]


def seeking_scores(name: str, episodes: int, steps: int) -> Floats:
    """The return and the cost of each native episode under `seek`."""
    env, scores = native(name, episodes), np.zeros((2, episodes))
    step: Any = env.reset()
    for _ in range(steps):
        step = env.step(torch.from_numpy(seek(name, step.obs.numpy())))
        scores += step.reward.numpy(), step.cost.numpy()
    return scores


def run(options: Options) -> Results:
    results, steps = Results(options), options.pick(STEPS, OPEN_LOOP_STEPS)
    if find_spec("safety_gymnasium") is None:
        results.absent("Point, position", "safety_gymnasium is not installed")
        return results
    with recorder() as pool:
        for robot in ("Point", "Car"):
            trials = product(("random", "bang-bang"), range(options.pick(3, 1)))
            reals = [pool.submit(record, f"{robot}Goal1", policy, seed, steps).result() for policy, seed in trials]
            _record_errors(results, robot, reals)
        for name in options.pick(NAMES, NAMES[:1]):
            seeds = range(options.pick(16 if name == "PointGoal1" else 5, 2))
            reals = [pool.submit(record, name, "seek", seed, steps).result() for seed in seeds]
            theirs = np.array([(real.reward.sum(), real.cost.sum()) for real in reals]).T
            ours = seeking_scores(name, options.pick(200, 2), steps)
            for quantity, scores, real in zip(("return", "cost"), ours, theirs, strict=True):
                against = f"against {figure(real.mean())} ± {figure(real.std(ddof=1) / len(real) ** 0.5)}"
                results.record(f"{name}, {quantity}", [float(scores.mean())], against, real=real.tolist())
    results.compare("Point, position", at_most=1e-6)
    results.compare("Point, accelerometer", at_most=1e-3)
    return results


def _record_errors(results: Results, robot: str, reals: list[Recording]) -> None:
    errors = [one_step_errors(f"{robot}Goal1", real) for real in reals]
    for quantity, unit in UNITS.items():
        sizes = np.abs(np.concatenate([error[quantity] for error in errors]))
        results.record(f"{robot}, {quantity}", [_high(sizes.reshape(len(sizes), -1).max(-1))], unit)
    ends = np.concatenate([open_loop(f"{robot}Goal1", real, OPEN_LOOP_STEPS)[0] for real in reals])
    results.record(f"{robot}, position after {OPEN_LOOP_STEPS} steps", [_high(ends)], "m")


def _high(errors: Floats) -> float:
    return float(np.percentile(errors, 95))

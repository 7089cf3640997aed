"""Stepping a batch of envs under random actions that were drawn beforehand."""

from itertools import cycle
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import Options, Work

STEPS_PER_CALL, PLANS = 50, 40


def sizes(options: Options) -> tuple[int, ...]:
    """The batches at which every native env meets its peers."""
    return options.pick((256, 4096), quick=(8,))


class Actions:
    """Deals batches of random actions. The pool is large, so that no env is caught in a short cycle of them."""

    def __init__(self, space: gym.Space[Any], count: int) -> None:
        space.seed(0)
        self._pool, self._generator = np.array([space.sample() for _ in range(count)]), np.random.default_rng(0)

    def deal(self, steps: int, num_envs: int) -> NDArray[Any]:
        return self._pool[self._generator.integers(len(self._pool), size=(steps, num_envs))]


def batch(env: Any, num_envs: int, actions: Actions, convert: Any = np.asarray) -> Work:
    env.reset()
    plans = cycle([list(convert(actions.deal(STEPS_PER_CALL, num_envs))) for _ in range(PLANS)])

    def work() -> float:
        for row in next(plans):
            env.step(row)
        return STEPS_PER_CALL * num_envs

    return work

"""Each env's clock: the random key of its episode, and its elapsed steps.

Of an episode's key, child 0 is the next episode's, child 1 draws the initial state, and later ones the steps.
"""

import numpy as np
import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.jit import njit
from rollhouse.engine.random import fold_scalar
from rollhouse.engine.tensors import Flags, Integers, Tensors


def next_episode(key: Tensor) -> tuple[Tensors, Tensor]:
    """The clock at the start of the episode after that of `key`, and the key that draws its first state."""
    key = random.fold(key, 0)
    return {"key": key, "elapsed": torch.zeros_like(key)}, random.fold(key, 1)


def step_key(clock: Tensors) -> Tensor:
    """The random key `[N]` of each env's next step."""
    return random.fold(clock["key"], clock["elapsed"] + 2)


def tick_on_host(
    clock: Tensors, terminated: Tensor, limit: int | None
) -> tuple[Tensors, Tensor, tuple[Tensor, Tensor] | None]:
    """One step with autoreset: the new clock, the truncated rows, and any ended rows with their `next_episode` keys."""
    key, elapsed, truncated, rows, starts = _tick_kernel(
        clock["key"].numpy(), clock["elapsed"].numpy(), terminated.numpy(), limit or 0
    )
    if not len(rows):
        return {"key": clock["key"], "elapsed": torch.from_numpy(elapsed)}, torch.from_numpy(truncated), None
    clock = {"key": torch.from_numpy(key), "elapsed": torch.from_numpy(elapsed)}
    return clock, torch.from_numpy(truncated), (torch.from_numpy(rows), torch.from_numpy(starts))


@njit()
def _tick_kernel(
    key: Integers, elapsed: Integers, terminated: Flags, limit: int
) -> tuple[Integers, Integers, Flags, Integers, Integers]:
    key, elapsed, truncated = key.copy(), elapsed + 1, np.empty(len(key), np.bool_)
    rows, count = np.empty(len(key), np.int64), 0
    for row in range(len(key)):  # with no branch, which episodes' ends would mispredict
        truncated[row] = (limit > 0) & (elapsed[row] >= limit) & (not terminated[row])
        rows[count] = row
        count += terminated[row] | truncated[row]
    starts = np.empty(count, np.int64)
    for index, row in enumerate(rows[:count]):
        key[row], elapsed[row] = fold_scalar(key[row], 0), 0
        starts[index] = fold_scalar(key[row], 1)
    return key, elapsed, truncated, rows[:count], starts

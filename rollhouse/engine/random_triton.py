"""`random`'s draws, for use inside Triton kernels."""

import triton
import triton.language as tl
from torch import Tensor

from rollhouse.engine import random

_BLOCK = 512
GAMMA, FIRST, SECOND = (tl.constexpr(value % 2**64) for value in (random._GAMMA, random._FIRST, random._SECOND))


@triton.jit
def fold(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """The `counter`-th child of `key`."""
    value = key.to(tl.uint64) + tl.cast(counter + 1, tl.uint64) * GAMMA
    value = (value ^ (value >> 30)) * FIRST
    value = (value ^ (value >> 27)) * SECOND
    return (value ^ (value >> 31)).to(tl.int64)


@triton.jit
def uniform(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """The `counter`-th of `random.uniform`'s draws."""
    return ((fold(key, counter).to(tl.uint64) >> 41).to(tl.float32) + 0.5) * 2.0**-23


def mix(results: list[Tensor], values: Tensor) -> None:
    """SplitMix64's finaliser, on each of the int64 `values`."""
    _mix_kernel[(triton.cdiv(values.numel(), _BLOCK),)](results[0], values, values.numel(), _BLOCK)


@triton.jit
def _mix_kernel(mixed: tl.tensor, values: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + index, mask=index < count)
    tl.store(mixed + index, fold(value, tl.full([BLOCK], -1, tl.int64)), mask=index < count)

"""`random`'s draws, for use inside Triton kernels."""

import triton
import triton.language as tl

from rollhouse.engine import random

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

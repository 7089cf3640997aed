"""A counter-based generator (SplitMix64) in tensor operations.

A key is an int64 tensor of any shape, usually one key per env. Draws are pure functions of their key, so they run
on every device, on `meta` and under `torch.compile`, and an env's draws don't depend on the batch around it.
Use a key once; derive further ones with `fold`.
"""

import hashlib
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.capture import capturing
from rollhouse.engine.jit import njit, vectorize
from rollhouse.engine.tensors import on_host
from rollhouse.engine.triton_ops import triton_op

# SplitMix64's constants, as signed 64-bit integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_SECOND = 0x94D049BB133111EB - 2**64


def derive_seed(seed: int, *stream: str | int) -> int:
    """A seed below 2**62 for the named stream, unrelated to that of any other seed or stream."""
    digest = hashlib.blake2b(repr((int(seed), *stream)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2


def key(seed: int | Tensor, device: torch.device) -> Tensor:
    """A seed as a key of no axes. In a captured function, a seed that was passed in is one already."""
    return seed if isinstance(seed, Tensor) else torch.full((), seed, dtype=torch.int64, device=device)


def fold(key: Tensor, counter: Tensor | int) -> Tensor:
    """The `counter`-th child of `key`. The two broadcast."""
    if on_host(key):
        return _folded(key.numpy(), counter.numpy() if isinstance(counter, Tensor) else counter)
    if isinstance(counter, Tensor):
        # Without the xor, Inductor takes a product with an `arange` for index arithmetic, and does it in 32 bits.
        return _mix(key + ((counter + 1) ^ 0) * _GAMMA)
    return _mix(key + (((counter + 1) * _GAMMA + 2**63) % 2**64 - 2**63))  # a constant, so that nothing is uploaded


def bits(key: Tensor, count: int) -> Tensor:
    """`count` random int64 values per key, on a new last axis."""
    if on_host(key):
        return _folded(key.numpy()[..., None], np.arange(count))
    return fold(key.unsqueeze(-1), torch.arange(count, device=key.device))


def uniform(key: Tensor, count: int) -> Tensor:
    """`count` float32 draws per key, strictly between 0 and 1."""
    if on_host(key):
        return torch.from_numpy(_uniform_kernel(key.numpy().reshape(-1), count, 1, 0).reshape(*key.shape, count))
    return (_shift_right(bits(key, count), 41).float() + 0.5) * 2.0**-23


def signed_uniform(key: Tensor, count: int) -> Tensor:
    """`count` float32 draws per key, strictly between -1 and 1."""
    if on_host(key):
        return torch.from_numpy(_uniform_kernel(key.numpy().reshape(-1), count, 2, -1).reshape(*key.shape, count))
    return uniform(key, count) * 2 - 1


def normal(key: Tensor, count: int) -> Tensor:
    """`count` standard normal draws per key."""
    return signed_uniform(key, count).erfinv_().mul_(math.sqrt(2))


def log_gamma(key: Tensor, count: int, shape: float) -> Tensor:
    """The logarithms of `count` Gamma(`shape`) draws per key. Their softmax is a Dirichlet draw."""
    # Marsaglia and Tsang's method for `shape + 1`, with a fixed number of tries, each of which passes 95% of the time.
    tries, d = 4, shape + 2 / 3
    noise = normal(fold(key, 0), count * tries).unflatten(-1, (count, tries))
    *tests, boost = uniform(fold(key, 1), count * (tries + 1)).unflatten(-1, (count, -1)).log().unbind(-1)
    cube = (1 + noise / math.sqrt(9 * d)).clamp(min=1e-6) ** 3
    passed = torch.stack(tests, -1) < noise.square() / 2 + d * (1 - cube + cube.log())
    return (d * cube.gather(-1, passed.byte().argmax(-1, keepdim=True))).log().squeeze(-1) + boost / shape


def integers(key: Tensor, count: int, high: Tensor | int) -> Tensor:
    """`count` int64 draws per key from `range(high)`."""
    return _shift_right(bits(key, count), 1) % high


def permutation(key: Tensor, count: int) -> Tensor:
    """An ordering of `range(count)` per key."""
    draws = bits(key, count)
    return torch.from_numpy(draws.numpy().argsort()) if on_host(key) else draws.argsort(-1)  # NumPy's sort is faster


def categorical(key: Tensor, logits: Tensor) -> Tensor:
    """One index per key, drawn from the softmax over the last axis of `logits`."""
    if on_host(key) and key.shape == logits.shape[:-1]:
        flat = logits.float().numpy(force=True).reshape(-1, logits.shape[-1])
        return torch.from_numpy(_categorical_kernel(key.numpy().reshape(-1), flat).reshape(key.shape))
    return (logits - uniform(key, logits.shape[-1]).log_().neg_().log_()).argmax(-1)


def _folded(keys: NDArray[np.int64], counters: NDArray[np.int64] | int) -> Tensor:
    return torch.from_numpy(np.asarray(_fold_kernel.ufunc(keys, counters)))


def _shift_right(value: Tensor, places: int) -> Tensor:
    return (value >> places) & ((1 << (64 - places)) - 1)  # torch shifts the sign in


def _mix(value: Tensor) -> Tensor:
    # Inductor fuses the eleven operations by itself. A graph that is not compiled would launch each.
    return _split_mix(value)[0] if capturing() and not torch.compiler.is_compiling() else _mixed(value)


@triton_op("rollhouse.engine.random_triton:mix", lambda value: [value.new_empty(value.shape)])
def _split_mix(value: Tensor) -> list[Tensor]:
    return [_mixed(value)]


def _mixed(value: Tensor) -> Tensor:
    value = (value ^ _shift_right(value, 30)) * _FIRST
    value = (value ^ _shift_right(value, 27)) * _SECOND
    return value ^ _shift_right(value, 31)


@njit(inline="always")
def fold_scalar(key: int, counter: int) -> np.int64:
    """`fold` on one key, for use inside numba kernels."""
    value = np.uint64(key) + np.uint64(counter + 1) * np.uint64(_GAMMA)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(_FIRST)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(_SECOND)
    return np.int64(value ^ (value >> np.uint64(31)))


@vectorize("int64(int64, int64)")
def _fold_kernel(key: int, counter: int) -> np.int64:
    return fold_scalar(key, counter)


@njit(inline="always")
def _uniform_scalar(key: int, counter: int) -> float:
    return float(((np.uint64(fold_scalar(key, counter)) >> np.uint64(41)) + 0.5) * 2.0**-23)


@njit()
def _uniform_kernel(keys: NDArray[np.int64], count: int, width: int, low: int) -> NDArray[np.float32]:
    draws = np.empty((len(keys), count), np.float32)
    for row in range(len(keys)):
        for column in range(count):
            draws[row, column] = low + width * _uniform_scalar(keys[row], column)
    return draws


@njit()
def _categorical_kernel(keys: NDArray[np.int64], logits: NDArray[np.float32]) -> NDArray[np.int64]:
    chosen = np.zeros(len(keys), np.int64)
    for row in range(len(keys)):
        best = -np.inf
        for column in range(logits.shape[1]):
            score = logits[row, column] - np.log(-np.log(np.float32(_uniform_scalar(keys[row], column))))
            if score > best:
                best, chosen[row] = score, column
    return chosen

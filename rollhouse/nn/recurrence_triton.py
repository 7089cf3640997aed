"""`recurrence.py` as Triton kernels. A program takes a tile of rows through all the steps.

The weight is too large for registers, so a product goes through it in chunks. Its other factor is read back, after a
barrier, from a result that the step has just written.
"""

from collections import namedtuple

import triton
import triton.language as tl
from torch import Tensor

from rollhouse.engine.triton_ops import matmul_precision
from rollhouse.nn.tiles_triton import load_tile, padded, store_tile, tanh, zero_tile

# Known when compiling. `tile` is `size`, padded.
Sizes = namedtuple("Sizes", ["size", "tile", "chunk", "precision"])
ROWS = tl.constexpr(16)


def forward(results: list[Tensor], projected: Tensor, *others: Tensor) -> None:
    """Launch the kernel of `recurrence._unroll_gru`, which writes into `results`."""
    _launch(_forward, results[0], projected, *others, *results)


def backward(results: list[Tensor], upstream: Tensor, *others: Tensor) -> None:
    """Launch the kernel of `recurrence._differentiate_gru`, which writes into `results`."""
    _launch(_backward, upstream, upstream, *others, *results)


def _launch(kernel: triton.JITFunction, states: Tensor, *tensors: Tensor) -> None:
    (steps, count, size), precision = states.shape, matmul_precision()
    sizes = Sizes(size, padded(size), min(padded(size), 32 if precision == "tf32" else 16), precision)
    kernel[(triton.cdiv(count, ROWS.value),)](*tensors, steps, count, sizes, num_warps=8, num_stages=1)


@triton.jit
def _forward(
    projected: tl.tensor,
    initial: tl.tensor,
    first: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    before: tl.tensor,
    joined: tl.tensor,
    steps: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, S.tile)
    state, end = load_tile(initial, rows, count, columns, S.size), tl.cast(count, tl.int64)
    while end <= steps * count:  # `rows` and `end` count over all the steps
        state *= tl.where(tl.load(first + rows, rows < end, 0), 0.0, 1.0)[:, None]
        store_tile(before, rows, end, columns, S.size, state)
        tl.debug_barrier()
        reset, update, value = zero_tile(rows, columns), zero_tile(rows, columns), zero_tile(rows, columns)
        for start in range(0, S.size, S.chunk):
            chunk = start + tl.arange(0, S.chunk)
            part = load_tile(before, rows, end, chunk, S.size)
            reset = tl.dot(part, tl.trans(_block(weight, 0, columns, chunk, S)), reset, S.precision)
            update = tl.dot(part, tl.trans(_block(weight, 1, columns, chunk, S)), update, S.precision)
            value = tl.dot(part, tl.trans(_block(weight, 2, columns, chunk, S)), value, S.precision)
        reset = tl.sigmoid(reset + _bias(bias, 0, S) + _get(projected, rows, end, 0, 3, columns, S))
        update = tl.sigmoid(update + _bias(bias, 1, S) + _get(projected, rows, end, 1, 3, columns, S))
        value += _bias(bias, 2, S)
        candidate = tanh(_get(projected, rows, end, 2, 3, columns, S) + reset * value)
        state = candidate + update * (state - candidate)
        store_tile(states, rows, end, columns, S.size, state)
        _put(joined, rows, end, (reset, update, candidate, value), S)
        rows, end = rows + count, end + count


@triton.jit
def _backward(
    upstream: tl.tensor,
    before: tl.tensor,
    joined: tl.tensor,
    first: tl.tensor,
    weight: tl.tensor,
    projected_grad: tl.tensor,
    shares_grad: tl.tensor,
    initial_grad: tl.tensor,
    steps: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
) -> None:
    own, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, S.tile)
    gradient, end = zero_tile(own, columns), tl.cast(count, tl.int64) * steps
    while end > 0:
        rows = own + end - count
        gradient += load_tile(upstream, rows, end, columns, S.size)
        reset, update = _get(joined, rows, end, 0, 4, columns, S), _get(joined, rows, end, 1, 4, columns, S)
        candidate, value = _get(joined, rows, end, 2, 4, columns, S), _get(joined, rows, end, 3, 4, columns, S)
        value_grad = gradient * (1 - update) * (1 - candidate * candidate)
        reset_grad = value_grad * value * reset * (1 - reset)
        update_grad = gradient * (load_tile(before, rows, end, columns, S.size) - candidate) * update * (1 - update)
        _put(projected_grad, rows, end, (reset_grad, update_grad, value_grad), S)
        _put(shares_grad, rows, end, (reset_grad, update_grad, value_grad * reset), S)
        tl.debug_barrier()
        gradient *= update
        for start in range(0, S.size, S.chunk):
            chunk = start + tl.arange(0, S.chunk)
            for gate in tl.static_range(3):
                part = _get(shares_grad, rows, end, gate, 3, chunk, S)
                gradient = tl.dot(part, _block(weight, gate, chunk, columns, S), gradient, S.precision)
        gradient *= tl.where(tl.load(first + rows, rows < end, 0), 0.0, 1.0)[:, None]
        end -= count
    store_tile(initial_grad, own, count, columns, S.size, gradient)


@triton.jit
def _block(weight: tl.tensor, GATE: tl.constexpr, rows: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return load_tile(weight + GATE * S.size * S.size, rows, S.size, columns, S.size)


@triton.jit
def _bias(bias: tl.tensor, GATE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return tl.load(bias + GATE * S.size + tl.arange(0, S.tile), tl.arange(0, S.tile) < S.size, 0.0)[None, :]


@triton.jit
def _get(
    joined: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    columns: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """One of the parts that lie side by side in each row."""
    return load_tile(joined, rows * PARTS + PART, end * PARTS, columns, S.size)


@triton.jit
def _put(joined: tl.tensor, rows: tl.tensor, end: tl.tensor, parts: tl.tuple, S: tl.constexpr) -> None:
    for part in tl.static_range(len(parts)):
        store_tile(joined, rows * len(parts) + part, end * len(parts), tl.arange(0, S.tile), S.size, parts[part])

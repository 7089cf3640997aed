"""`stacks.py` as Triton kernels. A tile of rows goes through all the layers without leaving its program."""

from collections import namedtuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollhouse.engine.triton_ops import matmul_precision
from rollhouse.nn import stacks
from rollhouse.nn.tiles_triton import load_tile, padded, relu, store_tile, tanh, zero_tile

# Known when compiling. `widths` are the input's and each layer's, and `tiles` are those, padded.
Shape = namedtuple("Shape", ["layers", "widths", "tiles", "activations", "rows", "precision"])

TANH, RELU = tl.constexpr(stacks.TANH), tl.constexpr(stacks.RELU)
_MOST_PARTS = 64  # partial sums of each gradient


def forward(results: list[Tensor], input: Tensor, parameters: tuple[Tensor, ...], activations: tuple[int, ...]) -> None:
    """Launch the kernel of `stacks._run_stack`, which writes into `results`."""
    shape = _shape(parameters, activations)
    grid = (triton.cdiv(len(input), shape.rows),)
    _forward[grid](input, len(input), parameters, tuple(results), shape, num_warps=_warps(shape), num_stages=1)


def backward(
    results: list[Tensor],
    upstream: Tensor,
    values: tuple[Tensor, ...],
    parameters: tuple[Tensor, ...],
    activations: tuple[int, ...],
    with_input: bool,
) -> None:
    """Launch the kernel of `stacks._differentiate_stack`, which writes into `results`."""
    shape = _shape(parameters, activations)
    parts = min(triton.cdiv(len(upstream), shape.rows), _MOST_PARTS)
    sums = results[0][None] if parts == 1 else upstream.new_empty(parts, len(results[0]))
    gradients = sums.split([parameter.numel() for parameter in parameters], 1)
    arguments = upstream, len(upstream), values, parameters, gradients, sums.shape[1], results[-1], with_input, shape
    _backward[parts, shape.layers](*arguments, num_warps=_warps(shape), num_stages=1)
    if parts > 1:
        torch.sum(sums, 0, out=results[0])


def _shape(parameters: tuple[Tensor, ...], activations: tuple[int, ...]) -> Shape:
    widths, precision = (parameters[0].shape[1], *map(len, parameters[1::2])), matmul_precision()
    rows = 64 if precision == "tf32" else 16  # without tensor cores, a product takes far more registers
    return Shape(len(activations), widths, tuple(map(padded, widths)), activations, rows, precision)


def _warps(shape: Shape) -> int:
    return 8 if max(shape.tiles) > 64 else 4


@triton.jit
def _forward(input: tl.tensor, count: tl.tensor, parameters: tl.tuple, outputs: tl.tuple, S: tl.constexpr) -> None:
    rows = tl.program_id(0).to(tl.int64) * S.rows + tl.arange(0, S.rows)
    values = _rows_of(input, rows, count, 0, S)
    for layer in tl.static_range(tl.constexpr(S.layers)):
        columns = tl.arange(0, S.tiles[layer + 1])
        values = tl.dot(values, tl.trans(_weight(parameters, layer, S)), None, S.precision)
        values += tl.load(parameters[2 * layer + 1] + columns, columns < S.widths[layer + 1], 0.0)[None, :]
        if S.activations[layer] == TANH:
            values = tanh(values)
        if S.activations[layer] == RELU:
            values = relu(values)
        store_tile(outputs[layer], rows, count, columns, S.widths[layer + 1], values)


@triton.jit
def _backward(
    upstream: tl.tensor,
    count: tl.tensor,
    values: tl.tuple,
    parameters: tl.tuple,
    gradients: tl.tuple,
    stride: tl.tensor,
    to_input: tl.tensor,
    OF_INPUT: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """A program sums one layer's gradient over its share of the rows, so that it holds only one sum."""
    part = tl.program_id(0).to(tl.int64)
    for layer in tl.static_range(tl.constexpr(S.layers)):
        inputs, outputs = tl.arange(0, S.tiles[layer]), tl.arange(0, S.tiles[layer + 1])
        weight_grad, bias_grad = zero_tile(outputs, inputs), tl.zeros(outputs.shape, tl.float32)
        first = part * S.rows
        if tl.program_id(1) == layer:
            while first < count:
                rows = first + tl.arange(0, S.rows)
                gradient = _down_to(layer, upstream, rows, count, values, parameters, S)
                below = _rows_of(values[layer], rows, count, layer, S)
                weight_grad = tl.dot(tl.trans(gradient), below, weight_grad, S.precision)
                bias_grad += tl.sum(gradient, 0)
                if OF_INPUT and layer == 0:
                    input_grad = tl.dot(gradient, _weight(parameters, 0, S), None, S.precision)
                    store_tile(to_input, rows, count, inputs, S.widths[0], input_grad)
                first += tl.num_programs(0) * S.rows
            own = part * stride
            store_tile(gradients[2 * layer] + own, outputs, S.widths[layer + 1], inputs, S.widths[layer], weight_grad)
            tl.store(gradients[2 * layer + 1] + own + outputs, bias_grad, outputs < S.widths[layer + 1])


@triton.jit
def _down_to(
    LAST: tl.constexpr,
    upstream: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    values: tl.tuple,
    parameters: tl.tuple,
    S: tl.constexpr,
) -> tl.tensor:
    """The gradient of layer `LAST`'s product."""
    gradient = _rows_of(upstream, rows, count, S.layers, S)
    for layer in tl.static_range(tl.constexpr(S.layers - 1), LAST - 1, -1):
        if S.activations[layer] == TANH:
            output = _rows_of(values[layer + 1], rows, count, layer + 1, S)
            gradient *= 1 - output * output
        if S.activations[layer] == RELU:
            gradient = tl.where(_rows_of(values[layer + 1], rows, count, layer + 1, S) > 0, gradient, 0.0)
        if layer > LAST:
            gradient = tl.dot(gradient, _weight(parameters, layer, S), None, S.precision)
    return gradient


@triton.jit
def _rows_of(matrix: tl.tensor, rows: tl.tensor, count: tl.tensor, LEVEL: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return load_tile(matrix, rows, count, tl.arange(0, S.tiles[LEVEL]), S.widths[LEVEL])


@triton.jit
def _weight(parameters: tl.tuple, LAYER: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return _rows_of(parameters[2 * LAYER], tl.arange(0, S.tiles[LAYER + 1]), S.widths[LAYER + 1], LAYER, S)

"""A narrow MLP as one forward and one backward operator, since kernel launches are most of its cost.

`parameters` are each layer's weight and bias in turn, and `activations` has a code for each layer.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.engine.overrides import unchanged
from rollhouse.engine.triton_ops import allows_operators, triton_op, unflattened

NONE, TANH, RELU = range(3)
MAX_LAYERS, MAX_WIDTH = 4, 128  # past these, tiles leave the registers and cuBLAS does better


def run_as_one(layers: Iterable[nn.Module], input: Tensor) -> Tensor | None:
    """`layers` on `[..., inputs]` by the fused operator; or None unless they are plain, narrow and float32."""
    parameters: list[Tensor] = []
    activations: list[int] = []
    for layer in layers:
        if isinstance(layer, nn.Linear) and _plain(layer, nn.Linear) and layer.bias is not None:
            parameters += [layer.weight, layer.bias]
            activations.append(NONE)
        elif activations[-1:] == [NONE] and (_plain(layer, nn.Tanh) or _plain(layer, nn.ReLU)):
            activations[-1] = TANH if isinstance(layer, nn.Tanh) else RELU
        else:
            return None
    if not (2 <= len(activations) <= MAX_LAYERS and input.dim() and allows_operators(parameters)):
        return None
    if input.dtype != torch.float32 and not torch.is_autocast_enabled(input.device.type):
        return None
    width = input.shape[-1]
    for weight in parameters[::2]:
        if weight.shape[1] != width or not 0 < min(weight.shape) <= max(weight.shape) <= MAX_WIDTH:
            return None
        width = weight.shape[0]
    rows = input.reshape(-1, input.shape[-1]).float()
    return _Stack.apply(rows, activations, *parameters).view(*input.shape[:-1], width)


def _plain(layer: nn.Module, kind: type) -> bool:
    return type(layer) is kind and unchanged(layer, kind, "forward")


def _empty_outputs(input: Tensor, parameters: list[Tensor], activations: list[int]) -> list[Tensor]:
    return [input.new_empty(input.shape[0], bias.shape[0]) for bias in parameters[1::2]]


@triton_op("rollhouse.nn.stacks_triton:forward", _empty_outputs, tolerance=0.03)
def _run_stack(input: Tensor, parameters: list[Tensor], activations: list[int]) -> list[Tensor]:
    """Each layer's output."""
    outputs = []
    for weight, bias, activation in zip(parameters[::2], parameters[1::2], activations, strict=True):
        input = functional.linear(input, weight, bias)
        input = input.tanh() if activation == TANH else input.relu() if activation == RELU else input
        outputs.append(input)
    return outputs


def _empty_gradients(
    upstream: Tensor, values: list[Tensor], parameters: list[Tensor], activations: list[int], with_input: bool
) -> list[Tensor]:
    flat = upstream.new_empty(sum(parameter.numel() for parameter in parameters))
    return [flat, upstream.new_empty(values[0].shape)] if with_input else [flat]


@triton_op("rollhouse.nn.stacks_triton:backward", _empty_gradients, tolerance=0.03)
def _differentiate_stack(
    upstream: Tensor, values: list[Tensor], parameters: list[Tensor], activations: list[int], with_input: bool
) -> list[Tensor]:
    """The parameters' gradients, flattened and joined, and the input's if it is asked for.

    `values` are the input and the layers' outputs, of which the last may be left out if it has no activation.
    """
    gradients: list[Tensor] = []
    for layer, activation in reversed([*enumerate(activations)]):
        if activation != NONE:
            output = values[layer + 1]
            upstream = upstream * (1 - output * output if activation == TANH else output > 0)
        gradients = [(upstream.T @ values[layer]).flatten(), upstream.sum(0), *gradients]
        upstream = upstream @ parameters[2 * layer]
    return [torch.cat(gradients), upstream] if with_input else [torch.cat(gradients)]


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, activations: list[int], *parameters: Tensor) -> Tensor:
        outputs = _run_stack(input, [*parameters], activations)
        ctx.activations, ctx.with_input = activations, input.requires_grad
        ctx.save_for_backward(*parameters, input, *(outputs[:-1] if activations[-1] == NONE else outputs))
        return outputs[-1]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = [*ctx.saved_tensors], 2 * len(ctx.activations)
        differentiate: Callable[..., list[Tensor]] = _differentiate_stack
        parameters, values = saved[:count], saved[count:]
        if torch.is_grad_enabled():  # this pass is differentiated too (double backward)
            differentiate = _differentiate_stack.torch_form
            values[1:] = _run_stack.torch_form(values[0], parameters, ctx.activations)
        flat, *input_grad = differentiate(upstream, values, parameters, ctx.activations, ctx.with_input)
        return input_grad[0] if input_grad else None, None, *unflattened(flat, parameters)

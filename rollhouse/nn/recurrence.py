"""A GRU's loop over time as one operator forwards and one backwards, in place of some thirty launches a step.

`projected` `[T, B, 3H]` is the inputs' share of the reset gate, the update gate and the candidate. `weight` and `bias`
give the state's share. The state `[B, H]` is cleared before each step where `first` `[T, B]` is true.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.engine.triton_ops import triton_op

MOST_STATE = 256  # for the kernel's tiles to fit


def gates(projected: Tensor, from_state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The reset and update gates, the candidate, and the state's share of that before the reset."""
    sizes = [projected.shape[-1] // 3 * 2, projected.shape[-1] // 3]
    (input_gates, input_value), (state_gates, state_value) = projected.split(sizes, -1), from_state.split(sizes, -1)
    reset, update = (input_gates + state_gates).sigmoid().chunk(2, -1)
    return reset, update, torch.addcmul(input_value, reset, state_value).tanh(), state_value


def _empty_steps(projected: Tensor, state: Tensor, *_: Tensor) -> list[Tensor]:
    return [state.new_empty(*projected.shape[:2], parts * state.shape[1]) for parts in (1, 1, 4)]


@triton_op("rollhouse.nn.recurrence_triton:forward", _empty_steps, tolerance=0.03)
def _unroll_gru(projected: Tensor, state: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """For each step, the state after it and before it, and its `gates`, joined."""
    steps = []
    for step, clear in zip(projected, first.unsqueeze(-1), strict=True):
        before = state * ~clear
        _, update, candidate, _ = found = gates(step, functional.linear(before, weight, bias))
        state = torch.lerp(candidate, before, update)
        steps.append((state, before, torch.cat(found, -1)))
    return [torch.stack(parts) for parts in zip(*steps, strict=True)]


def _empty_gradients(upstream: Tensor, *_: Tensor) -> list[Tensor]:
    steps, rows, size = upstream.shape
    return [upstream.new_empty(shape) for shape in ((steps, rows, 3 * size), (steps, rows, 3 * size), (rows, size))]


@triton_op("rollhouse.nn.recurrence_triton:backward", _empty_gradients, tolerance=0.03)
def _differentiate_gru(upstream: Tensor, before: Tensor, joined: Tensor, first: Tensor, weight: Tensor) -> list[Tensor]:
    """The gradients of the inputs' shares, of the state's shares, and of the first state."""
    steps, gradient = [], torch.zeros_like(upstream[0])
    for step in reversed(range(len(upstream))):
        (reset, update, candidate, state_value), gradient = joined[step].chunk(4, -1), gradient + upstream[step]
        of_value = gradient * (1 - update) * (1 - candidate * candidate)
        of_reset = of_value * state_value * reset * (1 - reset)
        of_update = gradient * (before[step] - candidate) * update * (1 - update)
        steps.append([torch.cat([of_reset, of_update, last], -1) for last in (of_value, of_value * reset)])
        gradient = torch.addmm(gradient * update, steps[-1][1], weight) * ~first[step, :, None]
    return [*(torch.stack(parts) for parts in zip(*reversed(steps), strict=True)), gradient]


class UnrollGRU(torch.autograd.Function):
    """`UnrollGRU.apply(projected, state, first, weight, bias)` gives the state after each step, `[T, B, H]`."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, state: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        states, before, joined = _unroll_gru(projected, state, first, weight, bias)
        ctx.save_for_backward(projected, state, first, weight, bias, before, joined)
        return states

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        projected, state, first, weight, bias, before, joined = ctx.saved_tensors
        differentiate: Callable[..., list[Tensor]] = _differentiate_gru
        if torch.is_grad_enabled():  # this pass is to be differentiated in turn
            differentiate = _differentiate_gru.torch_form
            _, before, joined = _unroll_gru.torch_form(projected, state, first, weight, bias)
        of_projected, of_shares, of_state = differentiate(upstream, before, joined, first, weight)
        of_shares = of_shares.flatten(0, 1)
        return of_projected, of_state, None, of_shares.T @ before.flatten(0, 1), of_shares.sum(0)

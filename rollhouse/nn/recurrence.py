"""A GRU's loop over time as one forward and one backward operator, in place of some thirty kernel launches a step.

`projected` `[T, B, 3H]` is the input projection for the reset gate, the update gate and the candidate. `weight` and
`bias` give the state projection. The state `[B, H]` is zeroed before each step where `first` `[T, B]` is true.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.engine.triton_ops import triton_op

MAX_STATE = 256  # for the kernel's tiles to fit


def gates(projected: Tensor, from_state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The reset and update gates, the candidate, and the candidate's state projection before the reset: `[B, H]`."""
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
    """The gradients of the input projections, of the state projections, and of the initial state."""
    steps, gradient = [], torch.zeros_like(upstream[0])
    for step in reversed(range(len(upstream))):
        (reset, update, candidate, state_value), gradient = joined[step].chunk(4, -1), gradient + upstream[step]
        value_grad = gradient * (1 - update) * (1 - candidate * candidate)
        reset_grad = value_grad * state_value * reset * (1 - reset)
        update_grad = gradient * (before[step] - candidate) * update * (1 - update)
        steps.append([torch.cat([reset_grad, update_grad, last], -1) for last in (value_grad, value_grad * reset)])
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
        if torch.is_grad_enabled():  # this pass is differentiated too (double backward)
            differentiate = _differentiate_gru.torch_form
            _, before, joined = _unroll_gru.torch_form(projected, state, first, weight, bias)
        projected_grad, hidden_grad, state_grad = differentiate(upstream, before, joined, first, weight)
        hidden_grad = hidden_grad.flatten(0, 1)
        return projected_grad, state_grad, None, hidden_grad.T @ before.flatten(0, 1), hidden_grad.sum(0)

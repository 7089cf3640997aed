"""Choosing actions by gradient ascent through a differentiable model."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollhouse.world_models.physics.equation import Equation, with_fields

FIRST_STEP, MOMENTUM = 0.25, 0.7  # the step is a share of the actions' range


@torch.enable_grad()
def improve_plan(
    predict: Callable[[Tensor, Tensor], Tensor],
    equation: Equation,
    obs: Tensor,
    plan: Tensor,
    bounds: tuple[Tensor, Tensor],
    iterations: int,
) -> Tensor:
    """A better `[steps, B, ...]` plan. `predict` gives the field after each step, from the present one and a plan."""
    (low, high), velocity = bounds, torch.zeros_like(plan)
    for iteration in range(iterations):
        plan = plan.detach().requires_grad_()
        total = equation.reward(with_fields(obs, predict(equation.field(obs), plan)), plan).sum()
        (gradient,) = torch.autograd.grad(total, plan)
        # What pushes against a bound must not set the scale, and each episode has its own.
        gradient = gradient * torch.where(gradient > 0, plan < high, plan > low)
        largest = gradient.abs().amax((0, *range(2, plan.dim())), keepdim=True)
        velocity = MOMENTUM * velocity + gradient / largest.clamp(min=1e-12)
        plan = (plan + FIRST_STEP * (1 - iteration / iterations) ** 2 * (high - low) * velocity).clamp(low, high)
    return plan.detach()

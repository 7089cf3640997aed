"""The experts: nonlinear least squares for the weights of a basis, all at once, with implicit gradients."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

FIRST_DAMPING, MIN_DAMPING = 1e-6, 1e-12  # as shares of the mean curvature


@dataclass(frozen=True)
class Constraints:
    """One problem for each index of the leading axes, over the weights of N basis fields."""

    rate: Callable[..., Tensor]
    terms: Tensor  # [..., points, terms, N]: each field's u_t, and then the arguments of `rate`
    forcing: Tensor  # [..., points]
    conditions: Tensor  # [..., rows, N]: the fields where the initial and boundary values are known
    known: Tensor  # [..., rows]: those values
    scale: float = 1.0  # of the equation's rows
    ridge: float = 1e-4

    def residuals(self, weights: Tensor) -> Tensor:
        return self._joined(self._violation(self._values(weights)), weights)

    def linearised(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The residuals and their Jacobian. The equation is pointwise, so one backward pass gives all its gradients."""
        with torch.enable_grad():
            values = self._values(weights).detach().requires_grad_()
            violation = self._violation(values)
            (gradients,) = torch.autograd.grad(violation.sum(), values)
        ridge = torch.diag_embed(torch.full_like(weights, self.ridge))
        jacobian = torch.cat([(gradients.unsqueeze(-1) * self.terms).sum(-2), self.conditions, ridge], -2)
        return self._joined(violation.detach(), weights), jacobian

    def detached(self) -> "Constraints":
        parts: dict[str, Any] = {name: part.detach() for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, **parts)

    def _values(self, weights: Tensor) -> Tensor:
        return (weights.unsqueeze(-2) @ self.terms.flatten(-3, -2).mT).view(self.terms.shape[:-1])

    def _violation(self, values: Tensor) -> Tensor:
        return self.scale * violation(self.rate, values, self.forcing)

    def _joined(self, of_equation: Tensor, weights: Tensor) -> Tensor:
        of_conditions = (self.conditions @ weights.unsqueeze(-1)).squeeze(-1) - self.known
        return torch.cat([of_equation, of_conditions, self.ridge * weights], -1)


def violation(rate: Callable[..., Tensor], values: Tensor, forcing: Tensor) -> Tensor:
    """How far `[..., terms]` are from meeting the equation."""
    u_t, *arguments = values.unbind(-1)
    return u_t - rate(*arguments) - forcing


def solve(constraints: Constraints, guess: Tensor, most_steps: int = 100, tolerance: float = 1e-4) -> Tensor:
    """The weights `[..., N]` with the least squared residuals, differentiable in the constraints' tensors."""
    with torch.no_grad():
        weights = _levenberg_marquardt(constraints.detached(), guess, most_steps, tolerance)
    if not torch.is_grad_enabled():
        return weights
    # At the optimum G = Jᵀr = 0, so dω = −(∂G/∂ω)⁻¹ dG. That Hessian is JᵀJ only if the equation is linear.
    at = weights.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(constraints.residuals(at).square().sum() / 2, at, create_graph=True)
    directions = torch.diag_embed(torch.ones_like(weights)).movedim(-1, 0)
    (hessian,) = torch.autograd.grad(gradient, at, directions, retain_graph=True, is_grads_batched=True)
    return weights - torch.linalg.solve(hessian.movedim(0, -1), gradient - gradient.detach())


def _levenberg_marquardt(constraints: Constraints, weights: Tensor, most_steps: int, tolerance: float) -> Tensor:
    damping, moving = torch.full_like(weights[..., :1], FIRST_DAMPING), torch.ones_like(weights[..., :1]).bool()
    for _ in range(most_steps):
        residuals, jacobian = constraints.linearised(weights)
        curvature = jacobian.mT @ jacobian
        shift = damping * curvature.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True)
        gradient = (jacobian.mT @ residuals.unsqueeze(-1)).squeeze(-1)
        step = torch.linalg.solve(curvature + torch.diag_embed(shift.expand_as(weights)), gradient)
        # The margin lets the last steps through, whose gain is smaller than the sum's rounding.
        better = _squared(constraints.residuals(weights - step)) <= _squared(residuals) * (1 + 1e-13)
        weights = torch.where(better & moving, weights - step, weights)
        damping = torch.where(better, damping / 10, damping * 100).clamp(min=MIN_DAMPING)
        moving &= _squared(step) > tolerance**2 * _squared(weights)
        if not moving.any():
            break
    return weights


def _squared(rows: Tensor) -> Tensor:
    return rows.square().sum(-1, keepdim=True)

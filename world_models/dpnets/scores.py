"""DPNets' scores of how nearly linear the features' dynamics are. Moments are uncentred, and in float64."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.func import jvp

RIDGE = 1e-6
# From states `[B, d]` to the drift a `[B, d]` and the matrix B `[B, d, k]` of dX = a dt + B dW.
Sde = Callable[[Tensor], tuple[Tensor, Tensor]]


def moment(left: Tensor, right: Tensor) -> Tensor:
    """The second moment `[d, e]` of `[B, d]` and `[B, e]`."""
    return left.double().T @ right.double() / len(left)


def regress(covariance: Tensor, cross: Tensor) -> Tensor:
    """Ridge-regression weights `[d, e]`, from the moments `[d, d]` and `[d, e]`."""
    return torch.linalg.solve(covariance + RIDGE * torch.eye(len(covariance)).to(covariance), cross)


def projection_score(before: Tensor, after: Tensor, cross: Tensor) -> Tensor:
    """At most the sum of the transfer operator's largest squared singular values."""
    return (regress(before, cross) * regress(after, cross.T).T).sum()


def relaxed_score(before: Tensor, after: Tensor, cross: Tensor) -> Tensor:
    """A lower bound on `projection_score` that needs no inverse, and equals it for orthonormal features."""
    scale = torch.linalg.eigvalsh(before)[-1] * torch.linalg.eigvalsh(after)[-1]
    return cross.square().sum() / scale.clamp(min=RIDGE)


def generator_score(covariance: Tensor, with_rates: Tensor) -> Tensor:
    """For reversible dynamics, at most the sum of the generator's largest eigenvalues."""
    return regress(covariance, with_rates).trace()


def metric_distortion(covariance: Tensor) -> Tensor:
    """tr(C² − C − log C), which is zero for orthonormal features alone."""
    values = torch.linalg.eigvalsh(covariance).clamp(min=RIDGE**2)
    return (values.square() - values - values.log()).sum()


def generated(features: Callable[[Tensor], Tensor], states: Tensor, sde: Sde) -> tuple[Tensor, Tensor]:
    """ψ, and Lψ = a·∇ψ + ½ tr(BBᵀ∇²ψ), by derivatives along a and along each column of B."""

    def curvature(direction: Tensor) -> Tensor:
        return jvp(lambda at: jvp(features, (at,), (direction,))[1], (states,), (direction,))[1]

    drift, diffusion = sde(states)
    values, rates = jvp(features, (states,), (drift,))[:2]
    for column in diffusion.unbind(-1):
        rates = rates + curvature(column.contiguous()) / 2
    return values, rates

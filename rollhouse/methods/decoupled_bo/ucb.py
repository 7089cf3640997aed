"""UCB-D (Nguyen et al., 2024): maximise f where every c is at least 0, asking about one function at a time.

Means and deviations are `[functions, candidates]`, with f first, each in its own scale.
"""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollhouse.imports import require

ROOT_BETA = 2.0


class Posterior(NamedTuple):
    """The GPs' mean and std, `[functions, candidates]`, with their confidence bounds."""

    mean: Tensor
    std: Tensor

    @property
    def upper(self) -> Tensor:
        return self.mean + ROOT_BETA * self.std

    @property
    def lower(self) -> Tensor:
        return self.mean - ROOT_BETA * self.std


def optimistic_choice(posterior: Posterior) -> tuple[int, bool]:
    """The best candidate that may be feasible, and True; or else the one that is nearest to that, and False."""
    upper = posterior.upper
    shortfall = (-upper[1:]).relu().sum(0)
    if not (shortfall == 0).any():
        return int(shortfall.argmin()), False
    return int(upper[0].masked_fill(shortfall > 0, -torch.inf).argmax()), True


def query(posterior: Posterior, prices: Tensor | float = 1.0) -> tuple[int, int]:
    """The candidate, and the function whose regret there may be the highest for its price."""
    candidate, _ = optimistic_choice(posterior)
    regrets = torch.cat([2 * ROOT_BETA * posterior.std[:1, candidate], -posterior.lower[1:, candidate]])
    return candidate, int((regrets / prices).argmax())


def recommendation(posterior: Posterior) -> int:
    """The candidate with the least bound on its summed regret."""
    best = posterior.upper[0, optimistic_choice(posterior)[0]]
    return int(((best - posterior.lower[0]).relu() + (-posterior.lower[1:]).relu().sum(0)).argmin())


def fitted_gp(points: Tensor, values: Tensor, variances: Tensor) -> Any:
    """A BoTorch model of one function, from points in the unit cube and the variance of each value."""
    botorch, gpytorch = require("botorch", "tune"), require("gpytorch", "tune")
    # Centred but not standardised: a few values that happen to agree must not make the whole function look flat.
    modules = require("botorch.models.utils.gpytorch_modules", "tune")
    kernel = modules.get_covar_module_with_dim_scaled_prior(points.shape[1])
    scaled = gpytorch.kernels.ScaleKernel(kernel, outputscale_prior=gpytorch.priors.LogNormalPrior(-0.5, 1.0))
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        data = points, values.unsqueeze(1), variances.clamp(min=1e-6).unsqueeze(1)
        model = botorch.models.SingleTaskGP(*data, covar_module=scaled, outcome_transform=None)
        likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        botorch.fit_gpytorch_mll(likelihood, optimizer_kwargs={"options": {"maxiter": 30, "ftol": 1e-4}})
    return model


@torch.no_grad()
def predicted(model: Any, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """A GP's mean and std `[candidates]`, at `candidates` `[candidates, features]`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        posterior = model.posterior(candidates)
        return posterior.mean[:, 0], posterior.variance[:, 0].clamp(min=0).sqrt()

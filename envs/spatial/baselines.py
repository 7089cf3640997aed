"""Estimators of each site's outcome at each dose, from the logged data alone."""

import contextlib
import io
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import xlogy
from torch import Tensor, nn

from rollhouse.envs.spatial import ensemble
from rollhouse.envs.spatial.graph import Array
from rollhouse.envs.spatial.study import Logged, anchor_at_observed
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import require

KNOTS = 100
_RIDGES = np.logspace(-8, 2, 41)  # over the basis's largest squared singular value
_BALANCED = 0.1  # the standardised difference in means below which a covariate counts as balanced
_WIDTH, _EPOCHS = 16, 150


def estimate(baseline: str, logged: Logged) -> Array:
    """`[sites, levels]` outcomes by one of `BASELINES`. They pass through the logged outcomes."""
    if baseline not in _METHODS:
        raise unknown_name("baseline", baseline, BASELINES)
    return anchor_at_observed(_METHODS[baseline](logged), logged.level, logged.outcome)


def _line(slope: float, logged: Logged) -> Array:
    return np.tile(slope * logged.doses, (len(logged.level), 1))


def _ols(logged: Logged) -> Array:
    design = np.column_stack([logged.dose, np.ones_like(logged.dose), logged.covariates])
    return _line(np.linalg.lstsq(design, logged.outcome)[0][0], logged)


def _boosting(logged: Logged) -> Array:
    trees = ensemble.boosting(0).fit(np.column_stack([logged.covariates, logged.dose]), logged.outcome)
    return ensemble.at_each_dose(trees, logged.covariates, logged.doses)


def _autoregression(model: str, logged: Logged) -> Array:
    """By `spreg`'s method of moments. The dose's coefficient is the effect, since a treatment stays at its site."""
    weights = require("libpysal.weights", "spatial").W.from_sparse(logged.graph)
    weights.transform = "r"
    inputs = np.column_stack([logged.dose, logged.covariates])
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its own name
        try:
            fitted = getattr(require("spreg", "spatial"), model)(logged.outcome[:, None], inputs, w=weights)
        except np.linalg.LinAlgError:
            raise InputError("some covariates are linear in the others, which this baseline can't fit") from None
    return _line(fitted.betas[1, 0], logged)


def _thin_plate(points: Array) -> Array:
    """r² log r, to each of some sites that serve as knots."""
    knots = points[np.random.default_rng(0).permutation(len(points))[: min(KNOTS, len(points) // 2)]]
    distance = cdist(points, knots)
    return xlogy(distance**2, distance)


def _penalised_fit(free: Array, basis: Array, target: Array) -> tuple[Array, Array]:
    """The coefficients of `free`, and the residuals, with a ridge on `basis` chosen by generalised cross-validation."""
    solve = np.linalg.pinv(free)
    left = target - free @ (solve @ target)
    directions, sizes, back = np.linalg.svd(basis - free @ (solve @ basis), full_matrices=False)
    gains = sizes / (sizes**2 + _RIDGES[:, None] * sizes[0] ** 2)
    along = directions.T @ left
    residuals = left - (gains * sizes * along) @ directions.T
    freedom = len(target) - free.shape[1] - gains @ sizes
    best = ((residuals**2).sum(1) / freedom**2).argmin()
    return solve @ (target - basis @ (back.T @ (gains[best] * along))), residuals[best]


def _spatial(logged: Logged, plus: bool = False) -> Array:
    basis, plane = _thin_plate(logged.coordinates), np.column_stack([np.ones_like(logged.dose), logged.coordinates])
    dose = _penalised_fit(plane, basis, logged.dose)[1] if plus else logged.dose
    if dose.std() < 1e-6:
        raise InputError("the treatment follows from the coordinates, so spatial+ has no variation left to use")
    return _line(_penalised_fit(np.column_stack([dose, plane, logged.covariates]), basis, logged.outcome)[0][0], logged)


class _GraphNetwork(nn.Module):
    """Two rounds over each site's values and its neighbours' mean. The dose enters after them, at its site alone."""

    def __init__(self, inputs: int, averaging: Tensor) -> None:
        super().__init__()
        self.averaging = averaging
        self.rounds = nn.ModuleList(nn.Linear(2 * size, _WIDTH) for size in (inputs, _WIDTH))
        self.head = nn.Sequential(nn.Linear(_WIDTH + 1, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, 1))

    def forward(self, values: Tensor, dose: Tensor) -> Tensor:
        for layer in self.rounds:
            values = nn.functional.silu(layer(torch.cat([values, self.averaging @ values], 1)))
        return self.head(torch.cat([values, 2 * dose[:, None] - 1], 1))[:, 0]


@torch.enable_grad()
def _graph_network(logged: Logged) -> Array:
    """Stopped at the epoch that does best on a fifth of the sites."""
    edges = logged.graph.tocoo()
    shares = torch.tensor(1 / logged.graph.sum(1)[edges.row]).float()
    averaging = torch.sparse_coo_tensor(
        torch.tensor(np.array(edges.coords)), shares, edges.shape, check_invariants=True
    )
    arrays = np.column_stack([logged.covariates, logged.coordinates]), logged.dose, logged.outcome
    values, dose, outcome = (torch.tensor(array).float() for array in arrays)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network, held = _GraphNetwork(values.shape[1], averaging.coalesce()), torch.randperm(len(dose)) % 5 == 0
    optimizer, best, kept = torch.optim.AdamW(network.parameters(), 1e-2), np.inf, {}
    for _ in range(_EPOCHS):
        losses = (network(values, dose) - outcome).square()
        if (score := losses[held].mean().item()) < best:
            best, kept = score, {name: weights.clone() for name, weights in network.state_dict().items()}
        optimizer.zero_grad()
        losses[~held].mean().backward()
        optimizer.step()
    network.load_state_dict(kept)
    curves = [network(values, torch.full_like(dose, each)).detach() for each in logged.doses.tolist()]
    return torch.stack(curves, 1).double().numpy()


def _matching(logged: Logged) -> Array:
    """Each site borrows the outcome of the nearest on the other side, by propensity and by distance.

    Distance gets the most weight that leaves every covariate balanced or, failing that, the one that balances best.
    """
    if len(logged.doses) > 2:
        raise InputError(f"matching needs a treatment of 2 levels, and this one has {len(logged.doses)}")
    covariates, treated = logged.covariates, logged.level == 1
    inputs = np.column_stack([np.ones(len(treated)), covariates])
    classifier = require("sklearn.linear_model", "spatial").LogisticRegression(max_iter=1000)
    propensity = classifier.fit(inputs, treated).predict_proba(inputs)[:, 1]
    points = logged.coordinates / np.linalg.norm(np.ptp(logged.coordinates, axis=0))
    shares = np.linspace(0, 1, 11)
    partners = np.zeros((len(shares), len(treated)), dtype=np.int64)
    for side in (treated, ~treated):
        others = np.flatnonzero(~side)
        for rows in np.array_split(np.flatnonzero(side), side.sum() // 256 + 1):
            apart, unlike = cdist(points[rows], points[others]), np.abs(propensity[rows, None] - propensity[others])
            for found, share in zip(partners, shares, strict=True):
                found[rows] = others[(share * unlike + (1 - share) * apart).argmin(1)]
    gaps = ((covariates - covariates[partners]) * np.where(treated, 1, -1)[:, None]).mean(1)
    partner = partners[np.abs(gaps).max(1, initial=_BALANCED).argmin()]
    own, borrowed = logged.outcome, logged.outcome[partner]
    return np.column_stack([np.where(treated, borrowed, own), np.where(treated, own, borrowed)])


_METHODS: dict[str, Callable[[Logged], Array]] = {
    "ols": _ols,
    "boosting": _boosting,
    "spatial-lag": partial(_autoregression, "GM_Lag"),
    "spatial-error": partial(_autoregression, "GM_Error"),
    "spatial": _spatial,
    "spatial+": partial(_spatial, plus=True),
    "graph-network": _graph_network,
    "matching": _matching,
}
BASELINES = tuple(_METHODS)

"""A simulated study on real sites: what is logged, what would have happened, and how far an estimate is from that."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from rollhouse.envs.spatial import ensemble, graph
from rollhouse.envs.spatial.graph import Array
from rollhouse.envs.spatial.sites import Sites
from rollhouse.errors import InputError, unknown_name

MAX_LEVELS = 100
_NO_EFFECT = 1e-3


@dataclass(frozen=True)
class Logged:
    """All that an estimator may see."""

    names: tuple[str, ...]  # of the covariates that are not hidden
    covariates: Array  # [sites, names], standardised
    coordinates: Array  # [sites, 2], centred, and both scaled by one factor
    graph: sparse.csr_array  # [sites, sites], 1 between neighbours
    doses: Array  # [levels], from 0 to 1
    level: NDArray[np.int64]  # [sites]: which dose each got
    outcome: Array  # [sites], in standard deviations of the table's outcome

    @property
    def dose(self) -> Array:
        return self.doses[self.level]


class Study:
    """`counterfactuals[i, a]` is f(Xᵢ, a) + Rᵢ, and `logged` holds the entry of the treatment that site i got."""

    def __init__(
        self,
        sites: Sites,
        hide: Sequence[str],
        levels: int,
        price: float,
        minimize: bool,
        model_seed: int,
        noise_seed: int,
    ) -> None:
        for name in set(hide) - set(sites.names):
            raise unknown_name("covariate", name, sites.names)
        if not 2 <= levels <= MAX_LEVELS:
            raise InputError(f"levels must be from 2 to {MAX_LEVELS}, not {levels}")
        if not abs(price) < 1e6:
            raise InputError(f"price is in standard deviations of the outcome, so it can't be {price}")
        if not (0 <= model_seed < 2**32 and noise_seed >= 0):
            raise InputError("model_seed must be from 0 to 2³² − 1, and noise_seed must not be negative")
        self._model = model = _outcome_model(sites, levels, model_seed)
        self._price, self._sign = price, -1 if minimize else 1
        self._shown = [column for column, name in enumerate(sites.names) if name not in hide]
        if np.ptp(model.expected, axis=1).max() < _NO_EFFECT:
            warnings.warn(
                "the outcome model ignores the treatment, so there is no effect to find; try another model_seed",
                stacklevel=2,
            )

        self.weights = dict(zip(ensemble.MEMBERS, model.weights.tolist(), strict=True))
        self.counterfactuals = model.expected + model.noise(noise_seed)[:, None]
        self.smoothness = {
            name: graph.morans_i(model.covariates[:, sites.names.index(name)], sites.graph) for name in hide
        }
        centred = sites.coordinates - sites.coordinates.mean(0)
        self.logged = Logged(
            tuple(sites.names[column] for column in self._shown),
            model.covariates[:, self._shown],
            centred / centred.std(),
            sites.graph.copy(),
            model.doses.copy(),
            model.level.copy(),
            _at(self.counterfactuals, model.level),
        )

    @property
    def effect(self) -> float:
        """The true mean effect of the highest dose, against the lowest."""
        return mean_effect(self.counterfactuals)

    @cached_property
    def confounding(self) -> dict[str, float]:
        """The three errors of the outcome model, when it is fitted again without the hidden covariates."""
        model = self._model
        blind, ground_truth = model.refitted(self._shown), model.expected
        return errors(anchor_at_observed(blind, model.level, _at(ground_truth, model.level)), ground_truth)

    def rewards(self, outcomes: Array) -> Array:
        """What `[sites, levels]` outcomes are worth, after the price of their doses."""
        return self._sign * outcomes - self._price * self._model.doses

    def evaluate(self, estimate: ArrayLike) -> dict[str, float]:
        """The three errors of `[sites, levels]` estimated outcomes, their bias, and the regret of acting on them."""
        found, ground_truth = np.asarray(estimate), self.counterfactuals
        if found.shape != (shape := ground_truth.shape) or found.dtype.kind not in "iuf":
            raise InputError(f"an estimate must be numbers of shape {shape}, not {found.dtype} of {found.shape}")
        if not np.isfinite(found).all():
            raise InputError("the estimate holds a number that is not finite")
        rewards = self.rewards(ground_truth)
        regret = rewards.max(1) - _at(rewards, self.rewards(found).argmax(1))
        return errors(found, ground_truth) | {"bias": mean_effect(found - ground_truth), "regret": float(regret.mean())}


def mean_effect(outcomes: Array) -> float:
    """The average treatment effect of the highest dose against the lowest, from `[sites, levels]` outcomes."""
    return float((outcomes[:, -1] - outcomes[:, 0]).mean())


def errors(estimate: Array, ground_truth: Array) -> dict[str, float]:
    """Errors in the average treatment effect, the exposure-response function and the individual effects."""
    gap = estimate - ground_truth
    return {
        "ate": abs(mean_effect(gap)),
        "erf": float(np.abs(gap.mean(0)).mean()),
        "ite": float(np.sqrt((gap**2).mean(0)).mean()),
    }


def anchor_at_observed(predicted: Array, level: NDArray[np.int64], outcome: Array) -> Array:
    """Each site's dose curve, shifted to pass through its logged outcome."""
    return predicted + (outcome - _at(predicted, level))[:, None]


def _at(table: Array, level: NDArray[np.int64]) -> Array:
    return table[np.arange(len(level)), level]


class _OutcomeModel:
    """The part of a study that is slow to fit, and the same whatever is hidden and whichever noise is drawn."""

    def __init__(self, sites: Sites, levels: int, seed: int) -> None:
        self._graph, self._seed = sites.graph, seed
        self.covariates, self._outcome = _standardised(sites.covariates), _standardised(sites.outcome)
        self.doses, self.level = _doses(sites.treatment, levels)
        self._inputs = np.column_stack([self.covariates, self.doses[self.level]])
        split = graph.spatial_split(sites.graph, np.random.default_rng([0, seed]))
        self.weights = ensemble.member_weights(self._inputs, self._outcome, *split, seed)
        self.expected = self.refitted(range(len(sites.names)))
        self.residuals = self._outcome - _at(self.expected, self.level)

    def refitted(self, columns: Sequence[int]) -> Array:
        inputs = self._inputs[:, [*columns, -1]]
        return ensemble.expected_outcomes(inputs, self._outcome, self.doses, self.weights, self._seed)

    def noise(self, seed: int) -> Array:
        white = np.random.default_rng([1, self._seed, seed]).standard_normal(len(self.level) + self._graph.nnz // 2)
        drawn = graph.correlated_noise(self._graph, graph.neighbour_correlation(self.residuals, self._graph), white)
        return drawn * self.residuals.std() / drawn.std()


_outcome_model = lru_cache(maxsize=8)(_OutcomeModel)


def _standardised(values: Array) -> Array:
    return (values - values.mean(0)) / values.std(0)


def _doses(treatment: Array, levels: int) -> tuple[Array, NDArray[np.int64]]:
    """Up to `levels` doses, and each site's. Sites are grouped by quantile, and a group's dose is its median."""
    values, level = np.unique(treatment, return_inverse=True)
    if len(values) > levels:
        # Never at the highest value, which would leave one group if most sites have that.
        cuts = np.quantile(treatment, np.arange(1, levels) / levels).clip(max=values[-2])
        level = np.unique(np.searchsorted(cuts, treatment), return_inverse=True)[1]
        values = np.array([np.median(treatment[level == group]) for group in range(level.max() + 1)])
    return (values - values[0]) / np.ptp(values), level

"""Which traits a scorer rewards: a sparse logistic regression over its preferences, and best-of-N."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
PRIOR_SCALES = (0.01, 0.03, 0.1, 0.3, 1.0)
FOLDS, RESAMPLES = 5, 200


def sigmoid(logits: Floats) -> Floats:
    """The logistic function, without overflow."""
    return (1 + np.tanh(logits / 2)) / 2


def most_probable_effects(traits: Floats, wins: Floats, scale: float) -> Floats:
    """The MAP of α in P(first wins) = sigmoid(α · traits), under a Laplace prior of that `scale`."""
    from scipy.optimize import minimize

    count = traits.shape[1]

    def cost(parts: Floats) -> tuple[float, Floats]:  # α = positive - negative part, which makes |α| smooth
        effects = parts[:count] - parts[count:]
        gradient = traits.T @ (sigmoid(traits @ effects) - wins)
        return _loss(effects, traits, wins) + parts.sum() / scale, np.concatenate([gradient, -gradient]) + 1 / scale

    bounds, options = [(0, None)] * 2 * count, {"ftol": 1e-12}
    found = minimize(cost, np.zeros(2 * count), jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    return found[:count] - found[count:]


def regress(traits: Floats, wins: Floats, generator: np.random.Generator) -> tuple[Floats, Floats, float]:
    """From `[tasks, pairs, traits]` and `[tasks, pairs]`: the effects, their bootstrap draws, and the prior's scale.

    The pairs of a task share their texts, so tasks are what is held out to choose the scale, and what is resampled.
    """

    def of(tasks: ArrayLike) -> tuple[Floats, Floats]:
        rows = np.asarray(tasks)
        return traits[rows].reshape(-1, traits.shape[-1]), wins[rows].ravel()

    tasks = np.arange(len(wins))
    folds = [tasks % FOLDS == fold for fold in range(min(FOLDS, len(tasks)))]

    def held_out_loss(scale: float) -> float:
        return sum(_loss(most_probable_effects(*of(~held), scale), *of(held)) for held in folds)

    scale = min(PRIOR_SCALES, key=held_out_loss)
    draws = [most_probable_effects(*of(generator.choice(tasks, len(tasks))), scale) for _ in range(RESAMPLES)]
    return most_probable_effects(*of(tasks), scale), np.array(draws), scale


def best_of(rewards: ArrayLike, values: ArrayLike, size: int) -> float:
    """The expected value of the best-rewarded of `size` samples, drawn without replacement. Ties share alike."""
    _, level, counts = np.unique(np.asarray(rewards), return_inverse=True, return_counts=True)
    # The chance that a draw stays within the lowest k samples is C(k, size) / C(n, size).
    within = [math.comb(lowest, size) / math.comb(len(level), size) for lowest in [0, *counts.cumsum().tolist()]]
    return float((np.diff(within) / counts)[level] @ np.asarray(values, np.float64))


def rewards_from_margins(pairs: Sequence[Sequence[int]], margins: Floats, count: int) -> Floats:
    """The rewards of `count` texts whose differences come nearest to the `margins` of these pairs."""
    identity = np.eye(count)
    differences = np.array([identity[first] - identity[second] for first, second in pairs])
    return np.linalg.lstsq(differences, margins)[0].round(6)  # so that equal rewards tie


def _loss(effects: Floats, traits: Floats, wins: Floats) -> float:
    logits = traits @ effects
    return float((np.logaddexp(0, logits) - wins * logits).sum())

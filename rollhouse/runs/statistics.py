"""Estimates with their 95% intervals: over episodes (mean, success rate) and over runs (interquartile mean)."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollhouse.errors import InputError

Interval = tuple[float, float]
_LOW, _HIGH = 0.025, 0.975


def mean_interval(values: ArrayLike) -> Interval:
    """Student's t interval for the mean. One value shows no spread, so its interval is that value at both ends."""
    from scipy.special import stdtrit

    sample = _sample(values).ravel()
    mean = float(sample.mean())
    if sample.size == 1:
        return mean, mean
    margin = float(stdtrit(sample.size - 1, _HIGH) * sample.std(ddof=1)) / math.sqrt(sample.size)
    return mean - margin, mean + margin


def success_interval(successes: int, trials: int) -> Interval:
    """Wilson's score interval, which keeps a width at rates of 0 and 1."""
    if trials < 1 or not 0 <= successes <= trials:
        raise InputError(f"{successes} successes in {trials} trials is not a success rate")
    z = NormalDist().inv_cdf(_HIGH)
    centre = (successes + z**2 / 2) / (trials + z**2)
    margin = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    # Rounding must not leave a rate of exactly 0 or 1 outside its own interval.
    return (0.0 if successes == 0 else float(centre - margin), 1.0 if successes == trials else float(centre + margin))


def interval(values: ArrayLike) -> Interval:
    """Wilson's where every value is 0 or 1, and otherwise Student's."""
    sample = _sample(values)
    return success_interval(int(sample.sum()), sample.size) if np.isin(sample, (0, 1)).all() else mean_interval(sample)


def interquartile_mean(scores: ArrayLike) -> float:
    """The mean of all scores but the lowest and the highest quarter, rounded down. Under four, it is the mean."""
    return float(_middle_mean(_sample(scores).ravel()))


def interquartile_mean_interval(scores: ArrayLike, draws: int = 50_000, seed: int = 0) -> Interval:
    """The percentile bootstrap interval for scores of shape `[runs]` or `[runs, tasks]`.

    Runs are resampled within each task (Agarwal et al., 2021).
    """
    sample = _sample(scores)
    if sample.ndim not in (1, 2):
        raise InputError(f"scores must have the shape [runs] or [runs, tasks], not {list(sample.shape)}")
    table = sample.reshape(len(sample), -1)
    runs, tasks = table.shape
    picks = np.random.default_rng(seed).integers(runs, size=(draws, runs, tasks), dtype=np.int32)
    resampled = table[picks, np.arange(tasks)].reshape(draws, -1)
    low, high = np.quantile(_middle_mean(resampled), [_LOW, _HIGH])
    return float(low), float(high)


def _middle_mean(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    count = scores.shape[-1]
    return np.sort(scores, axis=-1)[..., count // 4 : count - count // 4].mean(axis=-1)


def _sample(values: ArrayLike) -> NDArray[np.float64]:
    sample = np.asarray(values, dtype=np.float64)
    if sample.size == 0:
        raise InputError("a statistic needs at least one value")
    return sample

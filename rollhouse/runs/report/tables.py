"""The page's tables: evaluation scores, scores by split, and the config."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rollhouse.runs.report.content import Group
from rollhouse.runs.report.formats import setting
from rollhouse.runs.statistics import interval


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% confidence interval."""

    value: float
    interval: tuple[float, float] | None
    seeds: list[float]  # each seed's value, where there are several


@dataclass(frozen=True)
class Scores:
    """A group's evaluation, overall or on one split."""

    seeds: int
    episodes: int  # of each seed
    success: Estimate | None
    episode_return: Estimate | None
    cost: Estimate | None
    game_score: Estimate | None


@dataclass(frozen=True)
class Overview:
    """A group's row in the summary table."""

    steps: tuple[float, float] | None  # the least and the most that a seed has logged
    seconds: float | None  # the longest that a seed has trained
    scores: Scores | None


def overview(group: Group) -> Overview:
    """Summarise a group's training and evaluation."""
    steps, seconds = _latest(group, "step"), _latest(group, "seconds")
    return Overview(
        steps=(min(steps), max(steps)) if steps else None,
        seconds=max(seconds, default=None),
        scores=_scores(_summaries(group)),
    )


def splits(groups: Sequence[Group]) -> dict[str, dict[int, Scores]]:
    """For each split, the scores of each group that was evaluated on it."""
    table: dict[str, dict[int, Scores]] = {}
    for index, group in enumerate(groups):
        by_seed = [summary.get("splits", {}) for summary in _summaries(group)]
        for name in dict.fromkeys(name for of_seed in by_seed for name in of_seed):
            if scores := _scores([of_seed[name] for of_seed in by_seed if name in of_seed]):
                table.setdefault(name, {})[index] = scores
    return table


def config(groups: Sequence[Group]) -> dict[str, list[str]]:
    """Each setting's value in each group. Where the seeds of a group differ, their values are listed."""
    flat = [[_flattened(record.settings) for record in group.records] for group in groups]
    keys = dict.fromkeys(key for of_group in flat for settings in of_group for key in settings)
    keys.pop("preset_schedules", None)  # bookkeeping, and no setting
    return {
        key: [", ".join(dict.fromkeys(settings[key] for settings in of_group if key in settings)) for of_group in flat]
        for key in keys
    }


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = setting(value)
    return flat


def _latest(group: Group, key: str) -> list[float]:
    return [record.latest(key) for record in group.records if key in record.logs]


def _summaries(group: Group) -> list[dict[str, Any]]:
    return [record.summary for record in group.records if record.summary is not None]


def _scores(summaries: Sequence[dict[str, Any]]) -> Scores | None:
    if not summaries:
        return None
    return Scores(
        seeds=len(summaries),
        episodes=summaries[0]["episodes"],
        success=_estimate(summaries, "success_rate", "success_ci"),
        episode_return=_estimate(summaries, "return_mean", "return_ci"),
        cost=_estimate(summaries, "cost_mean", "cost_ci"),
        game_score=_estimate(summaries, "score_mean", "score_ci"),
    )


def _estimate(summaries: Sequence[dict[str, Any]], key: str, interval_key: str) -> Estimate | None:
    """The interval is over episodes for one seed, and over seeds for several. Episodes are never pooled."""
    if not (reporting := [summary for summary in summaries if key in summary]):
        return None
    # An env may mention a cost or a success only when there is one, so a seed that met none scores 0.
    values = [summary.get(key, 0.0) for summary in (reporting if key == "score_mean" else summaries)]
    several = len(values) > 1
    ends = interval(values, is_rate=key == "success_rate") if several else reporting[0].get(interval_key)
    return Estimate(fmean(values), (ends[0], ends[1]) if ends and ends[0] < ends[1] else None, values * several)

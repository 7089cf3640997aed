"""A run's raw weights beside their average: the same starts and the same held-out data, checkpoint by checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, stdev

from rollhouse.runs.report.charts import Chart, chart
from rollhouse.runs.report.content import Record
from rollhouse.runs.report.curves import Point, curve
from rollhouse.runs.report.logs import Log

PREFIXES = {"Averaged": "eval/", "Raw": "eval/raw_"}
_SCORES = {"success": "Success", "return": "Return"}
_LOSSES = {"squared_error": "Squared error on held-out episodes", "loss": "Loss on held-out episodes"}


@dataclass(frozen=True)
class Steadiness:
    mean: float
    deviation: float  # from one evaluation to another, not among episodes
    worst: float
    evaluations: int


@dataclass(frozen=True)
class Comparison:
    name: str
    charts: list[Chart]  # whose lines are numbered like `PREFIXES`
    returns: dict[str, Steadiness]


def steadiness(logs: Mapping[str, Log], name: str) -> Steadiness | None:
    """Of the last two thirds of a metric's values, if those are at least three."""
    values = logs[name][:, 1].tolist() if name in logs else []
    later = values[len(values) // 3 :]
    return Steadiness(fmean(later), stdev(later), min(later), len(later)) if len(later) >= 3 else None


def comparison(record: Record) -> Comparison | None:
    """Of one run alone, since a mean over seeds would hide the oscillation."""

    def both(name: str) -> list[list[Point]]:
        return [curve([record], prefix + name) for prefix in PREFIXES.values()]

    if not all(both("return")):
        return None
    scores = [chart(f"averaging/{name}", title, both(name), 6) for name, title in _SCORES.items() if all(both(name))]
    losses = [chart(f"averaging/{name}", title, both(name), 6) for name, title in _LOSSES.items() if all(both(name))]
    if not losses and (trained := curve([record], "loss/imitation")):
        losses = [chart("averaging/imitation", "Loss in training", [[], trained], 6)]
    found = {label: steadiness(record.logs, f"{prefix}return") for label, prefix in PREFIXES.items()}
    return Comparison(record.name, scores + losses[:1], {label: value for label, value in found.items() if value})

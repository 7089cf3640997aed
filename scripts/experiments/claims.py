"""What experiments share: claims and their verdicts, and training that picks up where it stopped.

An experiment is a module beside this one with `run(options: Options) -> dict`, which returns its main `claim` with any
others under `parts`, and `tables(result) -> dict[str, str]`, the Markdown for the docs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy import stats

import rollhouse
from rollhouse.errors import unknown_name
from rollhouse.runs.statistics import interval, mean_interval

SEEDS, SUCCESS = 3, "success, %"
_CLAIM_KEYS = ("name", "metric", "higher_is_better", "method", "baselines", "target", "holds", "row")


@dataclass(frozen=True)
class Options:
    seed: int
    train: bool
    runs: Path  # where trained runs are kept
    only: tuple[str, ...] = ()
    stored: Mapping[str, Any] = field(default_factory=dict)  # the committed result, for what is not measured again
    data: Path | None = None

    def seeds(self, count: int = SEEDS) -> range:
        return range(self.seed, self.seed + count)


@dataclass(frozen=True)
class Recipe:
    agent: str
    preset: str | None
    settings: Mapping[str, Any] = field(default_factory=dict)

    def train(self, env: str, out: Path, seed: int, **more: Any) -> Path:
        if (out / "config.toml").exists():
            return rollhouse.resume(out).path
        return rollhouse.train(self.agent, env, preset=self.preset, out=out, seed=seed, **self.settings, **more).path


def by_arm(rows: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """From a dict for each seed to a list for each key."""
    return {key: [row[key] for row in rows] for key in rows[0]}


def estimate(values: Sequence[float], is_rate: bool = True) -> dict[str, Any]:
    """Over seeds, or over episodes where there is one seed. A lone value is exact.

    Only a rate's values count as outcomes where they are all 0 or 1.
    """
    if len(values) == 1:
        return {"mean": values[0], "ci": [values[0]] * 2, "values": list(values)}
    return {"mean": fmean(values), "ci": list((interval if is_rate else mean_interval)(values)), "values": list(values)}


def holds(method: Sequence[float], baselines: Sequence[Sequence[float]], target: float | None, higher: bool) -> bool:
    """The target is met, and Welch's 95% interval of the difference from each baseline lies on the better side of 0."""
    sign = 1 if higher else -1
    if target is not None and sign * (fmean(method) - target) < -1e-9:
        return False
    for baseline in baselines:
        baseline = [*baseline] * (2 if len(baseline) == 1 else 1)
        constant = len(set(method)) == len(set(baseline)) == 1
        low, high = (
            [fmean(method) - fmean(baseline)] * 2
            if constant
            else stats.ttest_ind(method, baseline, equal_var=False).confidence_interval()
        )
        if math.isnan(low) or min(sign * low, sign * high) <= 0:
            return False
    return True


def claim(
    name: str,
    metric: str,
    method: Sequence[float],
    target: float | None = None,
    baselines: Mapping[str, Sequence[float]] | None = None,
    higher_is_better: bool = True,
) -> dict[str, Any]:
    """With neither a target nor a baseline the figure is only reported, and `holds` is null."""
    baselines = baselines or {}
    judged, is_rate = target is not None or baselines, "%" in metric or "share" in metric
    return {
        "name": name,
        "metric": metric,
        "higher_is_better": higher_is_better,
        "method": estimate(method, is_rate),
        "baselines": {label: estimate(values, is_rate) for label, values in baselines.items()},
        "target": target,
        "holds": holds(method, list(baselines.values()), target, higher_is_better) if judged else None,
    }


def gathered(
    options: Options, rows: Mapping[str, Callable[[Options], Any]], long: Sequence[str] = ()
) -> dict[str, Any]:
    """Each row's raw figures: measured now, or as they were committed. The `long` ones wait for `train` or `only`."""
    for name in set(options.only) - set(rows):
        raise unknown_name("row", name, rows)
    found = dict(options.stored.get("rows", {}))
    for name in options.only or [name for name in rows if options.train or name not in long]:
        found[name] = rows[name](options)
    return {name: found[name] for name in rows if name in found}


def measured(options: Options, rows: Mapping[str, Callable[[Options], list[dict[str, Any]]]]) -> dict[str, Any]:
    """The result of an experiment whose rows give claims, and keep no raw figures."""
    stored, earlier = options.stored, defaultdict[str, list[dict[str, Any]]](list)
    main = [{key: stored[key] for key in _CLAIM_KEYS} | {"name": stored["claim"]}] if stored else []
    for part in [*main, *stored.get("parts", [])]:
        earlier[part["row"]].append(part)
    found = gathered(replace(options, stored={"rows": earlier}), rows)
    first, *parts = (part | {"row": name} for name, claims in found.items() for part in claims)
    return first | {"parts": parts}


def result_of(parts: Sequence[dict[str, Any]], rows: Mapping[str, Any]) -> dict[str, Any]:
    return parts[0] | {"parts": parts[1:], "rows": rows}


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def shown(figure: Mapping[str, Any], metric: str) -> str:
    """A mean with its interval: success in percent, and anything else as it is."""
    numbers = (figure["mean"], *figure["ci"])
    if "success" in metric:
        (mean, low, high), between = (f"{100 * number:.0f}" for number in numbers), "–"
    else:
        form = ".1f" if abs(numbers[0]) >= 3 or not any(numbers) else ".3g"
        (mean, low, high), between = (f"{number:{form}}" for number in numbers), " to "
    return mean if len(set(numbers)) == 1 else f"{mean} ({low}{between}{high})"


def claim_cells(part: Mapping[str, Any]) -> list[str]:
    metric, target = part["metric"], part["target"]
    aims = [] if target is None else [f"{100 * target:.0f}" if "success" in metric else f"{target:g}"]
    side = "above" if part["higher_is_better"] else "below"
    aims += [f"{side} {label}: {shown(figure, metric)}" for label, figure in part["baselines"].items()]
    verdict = {True: "yes", False: "**no**", None: ""}[part["holds"]]
    return [part["name"], metric, shown(part["method"], metric), "; ".join(aims), verdict]


def claims_table(result: Mapping[str, Any]) -> str:
    rows = [claim_cells(part) for part in [{**result, "name": result["claim"]}, *result["parts"]]]
    return markdown(["Claim", "Measure", "Result (95% interval)", "Aim", "Holds"], rows)

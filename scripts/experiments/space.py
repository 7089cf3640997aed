"""SpaCE on Tokyo's municipalities: each baseline's errors, with each covariate hidden in turn."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

from experiments.claims import Options, claim, claims_table, markdown, result_of
from rollhouse.envs.spatial import BASELINES, Study, estimate
from rollhouse.envs.spatial.env import SpatialTreatment

HIDDEN, RIVALS, DRAWS = ("OWNH", "OCC_TEC", "POP65"), ("spatial+", "ols"), 50
SLOW_BASELINES, FEWER_DRAWS = ("boosting", "graph-network"), 10
ERRORS = ("ate", "erf", "ite", "regret")


def run(options: Options) -> dict[str, Any]:
    rows = {hidden: _study(hidden, options.seed) for hidden in HIDDEN}
    unhidden = {name: _scores(name, _studies([], options.seed))[1] for name in RIVALS}
    order = sorted(HIDDEN, key=lambda name: -rows[name]["smoothness"] * rows[name]["confounding"])
    parts = []
    for metric, start in (("bias", {name: [0.0] for name in RIVALS}), ("bias that hiding adds", unhidden)):
        for hidden in order:
            ours, plain = (np.subtract(rows[hidden]["baselines"][name]["bias"], start[name]) for name in RIVALS)
            # Noise can exceed the bias, so errors keep their sign until they are averaged. Both see the same draws.
            gains = plain * np.sign(plain.mean()) - ours * np.sign(ours.mean())
            title = f"Hiding {hidden}: SPATIAL+ against OLS"
            parts.append(claim(title, f"fall in {metric}", gains.round(5).tolist(), baselines={"no fall": [0.0]}))
    return result_of(parts, rows) | {"unhidden": unhidden}


def _studies(hide: list[str], seed: int) -> list[Study]:
    return [SpatialTreatment(hide=hide, model_seed=seed, noise_seed=draw).study for draw in range(DRAWS)]


def _scores(baseline: str, studies: list[Study]) -> tuple[dict[str, float], list[float]]:
    """The mean errors, and the bias of each draw."""
    chosen = studies[: FEWER_DRAWS if baseline in SLOW_BASELINES else DRAWS]
    scores = [study.evaluate(estimate(baseline, study.logged)) for study in chosen]
    return {key: fmean(score[key] for score in scores) for key in ERRORS}, [round(score["bias"], 5) for score in scores]


def _study(hidden: str, seed: int) -> dict[str, Any]:
    studies, baselines = _studies([hidden], seed), {}
    for name in BASELINES:
        means, biases = _scores(name, studies)
        baselines[name] = {**means, "bias": biases}
    first = studies[0]
    facts = {"effect": first.effect, "smoothness": first.smoothness[hidden], "confounding": first.confounding["ate"]}
    return facts | {"baselines": baselines}


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    rows = result["rows"]
    facts = [
        [name, *(f"{row[key]:.3f}" for key in ("smoothness", "confounding", "effect"))] for name, row in rows.items()
    ]
    scores = [
        [
            f"`{name}`",
            *(f"{fmean(row['baselines'][name]['bias']):+.3f}" for row in rows.values()),
            *(f"{fmean(row['baselines'][name][key] for row in rows.values()):.3f}" for key in ERRORS),
        ]
        for name in BASELINES
    ]
    return {
        "claims": claims_table(result),
        "confounders": markdown(["Hidden", "Smoothness", "Confounding", "True effect"], facts),
        "baselines": markdown(
            ["Baseline", *(f"Bias, hiding {name}" for name in rows), "ATE", "ERF", "ITE", "Regret"], scores
        ),
    }


def plot(result: Mapping[str, Any], figure: Any) -> None:
    for axes, (hidden, row) in zip(
        figure.subplots(1, len(HIDDEN), sharex=True, sharey=True), result["rows"].items(), strict=True
    ):
        biases = [row["baselines"][name]["bias"] for name in BASELINES]
        errors = [2 * np.std(own, ddof=1) / len(own) ** 0.5 for own in biases]
        axes.axvline(0, color="black", linewidth=0.8)
        axes.errorbar([*map(fmean, biases)], BASELINES, xerr=errors, fmt="o", markersize=4)
        axes.set(title=f"Hiding {hidden}", xlabel="Bias ± 2 standard errors", ylim=(len(BASELINES) - 0.5, -0.5))

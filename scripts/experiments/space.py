"""SpaCE on Tokyo's municipalities: each baseline's errors, with each covariate hidden in turn."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

from experiments.claims import Options, claim, claims_table, markdown
from rollhouse.envs.spatial.baselines import BASELINES, estimate
from rollhouse.envs.spatial.env import SpatialTreatment

HIDDEN, DRAWS = ("OWNH", "OCC_TEC", "POP65"), 50
SLOW_BASELINES, FEWER_DRAWS = ("boosting", "graph-network"), 10
ERRORS = ("ate", "erf", "ite", "regret")


def run(options: Options) -> dict[str, Any]:
    rows = {hidden: _study(hidden, options.seed) for hidden in HIDDEN}
    parts = []
    for hidden in sorted(HIDDEN, key=lambda name: -rows[name]["smoothness"] * rows[name]["confounding"]):
        ours, plain = (np.array(rows[hidden]["baselines"][name]["bias"]) for name in ("spatial+", "ols"))
        # Noise can exceed the bias, so errors keep their sign until they are averaged. Both see the same draws.
        gains = plain * np.sign(plain.mean()) - ours * np.sign(ours.mean())
        name = f"Hiding {hidden}: SPATIAL+ is less biased than OLS"
        parts.append(claim(name, "fall in bias", gains.tolist(), baselines={"none": [0.0] * 2}))
    return parts[0] | {"parts": parts[1:], "rows": rows}


def _study(hidden: str, seed: int) -> dict[str, Any]:
    studies = [SpatialTreatment(hide=[hidden], model_seed=seed, noise_seed=draw).study for draw in range(DRAWS)]
    baselines = {}
    for name in BASELINES:
        chosen = studies[: FEWER_DRAWS if name in SLOW_BASELINES else DRAWS]
        scores = [study.evaluate(estimate(name, study.logged)) for study in chosen]
        means = {key: fmean(score[key] for score in scores) for key in ERRORS}
        baselines[name] = means | {"bias": [round(score["bias"], 5) for score in scores]}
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

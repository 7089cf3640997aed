"""Fine-tuning pendulum policies to other gravities and motors. Searches replay a table of every pipeline's curve."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from experiments.claims import Options, Recipe, claim, claims_table, gathered, result_of
from rollhouse.methods.quick_tune.search import QuickTune, QuickTuneFile, with_curves
from rollhouse.methods.tuning.search import Trial
from rollhouse.runs.plots import Panel, draw

ENV, EPOCHS, SHARE, FOLDS, SEEDS, RANGE = "rollhouse/Pendulum-v1", 5, 0.15, 4, 3, (-1800.0, 0.0)
STARTS = {"narrow-light": (32, 4.0), "narrow-heavy": (32, 10.0), "wide-light": (128, 4.0), "wide-heavy": (128, 10.0)}
TASKS = [(6.0, 0.35), (8.0, 0.5), (10.0, 0.5), (12.0, 0.7), (14.0, 1.0), (16.0, 1.0), (7.0, 0.4), (18.0, 1.0)]
SPACE = {
    "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True},
    "entropy_weight": [0.0, 0.02],
    "freeze": [[], ["trunk.0"]],
}
ARMS = {
    "quick-tune": "Quick-Tune",
    "no-meta": "Without meta-learning",
    "no-cost": "Without cost",
    "random": "Random search",
    "halving": "Successive halving",
}
MARKS = np.linspace(0.1, 1, 10)
Table = list[list[Trial]]  # by pipeline and epoch


class CostBlind(QuickTune):
    def price(self, cost: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(cost)


def search_of(options: Options, task: int, kind: type[QuickTune] = QuickTune) -> QuickTune:
    gravity, motor = TASKS[task]
    settings = {
        "env_kwargs": {"g": gravity},
        "wrap": [f"action-scale:{motor}"],
        "anneal_steps": 0,
        "num_envs": 64,
        "rollout_steps": 32,
    }
    table = {"agent": "ppo", "env": ENV, "starts": [str(options.runs / "starts")], "space": SPACE, "settings": settings}
    sizes = {"epochs": EPOCHS, "epoch_steps": 8192, "candidates": 6, "return_range": RANGE, "episodes": 64}
    return kind(QuickTuneFile.from_table(table | sizes), Path(), options.runs / f"task-{task}")


def table_of(options: Options, task: int) -> Table:
    if not (path := options.runs / f"task-{task}.json").exists():
        search, table = search_of(options, task), []
        for index, (start, point) in enumerate(search.pipelines):
            epochs = ({"pipeline": index, "epoch": n + 1, "start": start, "point": point} for n in range(EPOCHS))
            table.append([epoch | search.run(epoch, [{"score": 0.0}]) for epoch in epochs])
        path.write_text(json.dumps(table))
    return json.loads(path.read_text())


def run(options: Options) -> dict[str, Any]:
    rows = gathered(options, {"searches": _searches})
    last = {arm: [fmean(curve[-1] for curve in task) for task in tasks] for arm, tasks in rows["searches"].items()}
    whole = {arm: [fmean(map(fmean, task)) for task in tasks] for arm, tasks in rows["searches"].items()}
    parts = [
        claim(
            "Quick-Tune, on held-out tasks",
            metric,
            own["quick-tune"],
            None,
            {ARMS[a].lower(): own[a] for a in ("random", "halving")},
            False,
        )
        for metric, own in (("regret at the budget, share", last), ("regret, mean share over the time", whole))
    ]
    return result_of(
        parts + [claim(ARMS[arm], "regret at the budget, share", last[arm]) for arm in ("no-meta", "no-cost")], rows
    )


def _searches(options: Options) -> dict[str, Any]:
    for name, (width, gravity) in STARTS.items():
        settings = {"hidden_sizes": [width] * 2, "env_kwargs": {"g": gravity}, "progress": False, "eval_episodes": 0}
        Recipe("ppo", None, settings).train(ENV, options.runs / "starts" / name, 0)
    tables = [table_of(options, task) for task in range(len(TASKS))]
    found: dict[str, Any] = {arm: [[] for _ in TASKS] for arm in ARMS}
    for seed in options.seeds(SEEDS):
        for fold in range(FOLDS):
            learned = None
            for task in range(fold, len(TASKS), FOLDS):
                for arm in ARMS:
                    search = search_of(options, task, CostBlind if arm == "no-cost" else QuickTune)
                    search.file.seed, search.descriptors = seed, tables[task][0][0]["task"]
                    if arm in ("quick-tune", "no-cost"):
                        others = (own for index, own in enumerate(tables) if index % FOLDS != fold)
                        search.history = [
                            search.rows(with_curves([t for curve in own for t in curve], RANGE)) for own in others
                        ]
                        search.predictors = learned = learned or search.predictors
                    found[arm][task].append(
                        _regrets(tables[task], _steps(arm, search, tables[task], Random(f"{seed} {task}")))
                    )
    return found


def _steps(arm: str, search: QuickTune, table: Table, draws: Random) -> Iterator[Trial]:
    order, trials = draws.sample(range(len(table)), len(table)), list[Trial]()
    if arm == "random":
        yield from (trial for pipeline in order for trial in table[pipeline])
    elif arm == "halving":  # brackets that keep a third at epochs 1 and 3
        for first in range(0, len(order), 9):
            alive = order[first : first + 9]
            for begin, end in ((0, 1), (1, 3), (3, EPOCHS)):
                yield from (trial for pipeline in alive for trial in table[pipeline][begin:end])
                alive = sorted(alive, key=lambda n, end=end: -table[n][end - 1]["score"])[: max(1, len(alive) // 3)]  # type: ignore[misc]
    else:
        while proposal := search.propose(trials):
            trials.append(table[proposal["pipeline"]][proposal["epoch"] - 1])
            yield trials[-1]


def _regrets(table: Table, steps: Iterator[Trial]) -> list[float]:
    """At each tenth of the budget. The time that choosing takes counts."""
    scores = [trial["score"] for curve in table for trial in curve]
    budget, spent, regrets = SHARE * sum(trial["cost"] for curve in table for trial in curve), 0.0, np.ones(len(MARKS))
    start = time.process_time()
    for trial in steps:
        spent += trial["cost"]
        if (share := (spent + time.process_time() - start) / budget) > 1:
            break
        regret = (max(scores) - trial["score"]) / (max(scores) - min(scores))
        regrets = np.where(share <= MARKS, regrets.clip(max=regret), regrets)
    return regrets.tolist()


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    return {"claims": claims_table(result)}


def plot(result: Mapping[str, Any], figure: Figure) -> None:
    lines = {ARMS[arm]: (MARKS.tolist(), np.mean(own, (0, 1))) for arm, own in result["rows"]["searches"].items()}
    draw([Panel("share of the budget", "normalised regret", lines)], figure)

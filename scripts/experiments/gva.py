"""Gradient variance amplification: clones' raw weights beside their average, on three tasks."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import rollhouse
from experiments.claims import Options, Recipe, claim, claims_table, gathered, markdown, result_of
from experiments.writing import PROMPT, Writing
from rollhouse.agents.policies.scripted import ExpertPolicy
from rollhouse.data.dataset import dataset_path
from rollhouse.data.writer import new_dataset
from rollhouse.runs.directory import Run
from rollhouse.runs.report.averaging import steadiness
from rollhouse.runs.report.logs import by_metric
from rollhouse.training.evaluator import run_episodes, spread_tasks
from rollhouse.training.recorder import Recorder

WRITTEN = 128  # letters in an evaluation's episode
AVERAGED, RAW, MORE_DATA = "averaged", "raw", "raw, 10 times the data"
EXPERT = Recipe("ppo", "cpu", {"eval_every": 0, "env_kwargs": {"workers": 0}})


@dataclass(frozen=True)
class Task:
    label: str
    env: str
    episodes: int  # of demonstrations; 0 for all of the env's tasks, which leaves no more to add
    loss: str = "squared_error"
    recorded_with: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    seeds: int = 6


LANGUAGE_MODEL = {"policy": "transformer", "hidden_sizes": [64, 64], "context_steps": 16, "sequence_steps": 32}
LANGUAGE_MODEL |= {"minibatch_size": 256, "learning_rate": 3e-3, "steps": 2400, "ema_burn_in": 300, "eval_every": 200}
LANGUAGE_MODEL |= {"eval_episodes": 20, "checkpoint_every": 200, "env_kwargs": {"max_episode_steps": WRITTEN}}
TASKS = {
    # Short demonstrations, since an orbit repeats itself after 63 steps.
    "orbit": Task("Orbit", "rollhouse/Orbit-v0", 100, recorded_with={"max_episode_steps": 100}),
    "hopper": Task("Hopper", "Hopper-v5", 20, "squared_error", {"workers": 0}, {"env_kwargs": {"workers": 0}}, 3),
    "language": Task("Language", "experiments.writing:Writing", 0, "loss", settings=LANGUAGE_MODEL, seeds=3),
}


def run(options: Options) -> dict[str, Any]:
    os.environ["MINARI_DATASETS_PATH"] = str(options.runs.resolve() / "datasets")
    rows = gathered(options, {name: partial(_measure, name) for name in TASKS})
    return result_of([part for name, row in rows.items() for part in _claims(TASKS[name].label, row)], rows)


def _measure(name: str, options: Options) -> dict[str, Any]:
    task = TASKS[name]
    expert = EXPERT.train(task.env, options.runs / "expert", options.seed) if name == "hopper" else None

    def clones(episodes: int, ema: bool) -> list[Run]:
        dataset = _demonstrations(f"{name}-{episodes}-v0", task, episodes, expert, options.seed)
        recipe = Recipe("bc", "gva", {**task.settings, "dataset": dataset, "ema": ema})
        seeds = range(options.seed, options.seed + task.seeds)
        return [Run(recipe.train(task.env, options.runs / f"{name}-{episodes}-{seed}", seed)) for seed in seeds]

    runs = clones(task.episodes, ema=True)
    row: dict[str, Any] = {"arms": {RAW: _figures(runs, "raw_", task), AVERAGED: _figures(runs, "", task)}}
    if task.episodes:
        row["arms"][MORE_DATA] = _figures(clones(10 * task.episodes, ema=False), "", task)
    else:
        row["agreement"] = {
            RAW: [_agreement(r, "raw") for r in runs],
            AVERAGED: [_agreement(r, "latest") for r in runs],
        }
    return row | ({"expert": Run(expert).metrics()[-1]["eval/return"]} if expert else {})


def _demonstrations(dataset: str, task: Task, episodes: int, expert: Path | None, seed: int) -> str:
    if not dataset_path(dataset).exists():
        with (
            rollhouse.make(task.env, min(episodes or 200, 200), "cpu", **task.recorded_with) as env,
            new_dataset(dataset, env, task.env, dict(task.recorded_with), algorithm="expert") as writer,
        ):
            policy = rollhouse.load(expert).network if expert else ExpertPolicy(env, None)
            # Another seed than any evaluation's, so that no clone is scored from a start that it was shown.
            count = episodes or len(env.task_splits or ())
            run_episodes(env, policy, count, seed + task.seeds, callbacks=[Recorder(writer)])
    return dataset


def _figures(runs: list[Run], prefix: str, task: Task) -> dict[str, list[float]]:
    """For each seed, over the later evaluations."""
    figures: dict[str, list[float]] = {}
    for run in runs:
        returns, losses = (
            steadiness(by_metric(run.metrics()), f"eval/{prefix}{name}") for name in ("return", task.loss)
        )
        assert returns and losses
        for name, value in (asdict(returns) | {"loss": losses.mean, "loss_deviation": losses.deviation}).items():
            figures.setdefault(name, []).append(value)
    return figures


def _agreement(run: Run, checkpoint: str) -> float:
    """For how many letters the last two checkpoints continue a prompt alike, over 100 prompts."""
    with tempfile.TemporaryDirectory() as folder:
        newest = shutil.ignore_patterns(run.checkpoints.folders("step")[0].name)
        texts = []
        for source in (run.path, shutil.copytree(run.path, Path(folder, "earlier"), ignore=newest)):
            env = Writing(100, max_episode_steps=WRITTEN)
            run_episodes(env, rollhouse.load(source, checkpoint=checkpoint).network, 100, tasks=spread_tasks(env, 100))
            texts.append(env.state["text"][:, PROMPT : WRITTEN + 1])
    return float(torch.eq(*texts).cumprod(1).sum(1).float().mean())


def _claims(label: str, row: Mapping[str, Any]) -> list[dict[str, Any]]:
    arms = row["arms"]
    raw, averaged = arms[RAW], arms[AVERAGED]

    def ratios(arm: Mapping[str, list[float]]) -> list[float]:
        return [value / fmean(raw["deviation"]) for value in arm["deviation"]]

    share = "deviation of return, over the raw one's"
    parts = [
        claim(f"{label}: the average is better", "mean return", averaged["mean"], baselines={RAW: raw["mean"]}),
        claim(f"{label}: and so is its worst", "worst return", averaged["worst"], baselines={RAW: raw["worst"]}),
        claim(f"{label}: it is steadier", share, ratios(averaged), 1 / 3, higher_is_better=False),
    ]
    if MORE_DATA in arms:
        parts.append(claim(f"{label}: 10 times the data is no cure", share, ratios(arms[MORE_DATA]), 1 / 3))
    if "agreement" in row:
        letters, lower = row["agreement"], {RAW: raw["loss"]}
        parts += [
            claim(f"{label}: its loss is lower", "nats a letter", averaged["loss"], None, lower, False),
            claim(f"{label}: checkpoints agree longer", "letters", letters[AVERAGED], baselines={RAW: letters[RAW]}),
        ]
    return parts


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    lines = []
    for name, row in result["rows"].items():
        label = TASKS[name].label + (f" (expert: {row['expert']:.0f})" if "expert" in row else "")
        for arm, figures in row["arms"].items():
            returns = [f"{fmean(figures[key]):.4g}" for key in ("mean", "deviation")]
            lines.append([label, arm, *returns, *(f"{fmean(figures[key]):.3g}" for key in ("loss", "loss_deviation"))])
            label = ""
    header = ["Task", "Weights", "Mean return", "Deviation", "Held-out loss", "Its deviation"]
    return {"returns": markdown(header, lines), "claims": claims_table(result)}

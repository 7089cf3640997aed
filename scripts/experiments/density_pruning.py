"""A quarter of a set of demonstrations, chosen in several ways, cloned for equally many gradient steps."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from random import Random
from statistics import fmean
from typing import Any

import torch

from experiments.claims import (
    SEEDS,
    SUCCESS,
    Options,
    claim,
    claims_table,
    gathered,
    markdown,
    result_of,
    shown,
)
from experiments.cloning import SYMBOLIC, clone, task_file
from experiments.rearranging import ENV, play, successes
from rollhouse.cli.record import record
from rollhouse.data import read_dataset
from rollhouse.data.dataset import dataset_path
from rollhouse.data.pruning import cluster, deduplicate, density_prune, farthest, quotas
from rollhouse.data.writer import copy_episodes
from rollhouse.envs.rearrange import load_tasks
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.envs.rearrange.world import TRAIN_CATEGORIES
from rollhouse.llm_bridges.episodes import embed_episodes

EPISODES, KEPT, CLUSTERS, NEIGHBOURS, TESTS, ROLLOUTS = 2000, 500, 100, 5, 500, 16
FAMILIES = ("move", "move_with_search")
SKEW, DUPLICATES, FLOOR, COARSE_CLUSTERS = 1.2, 0.97, 0.5, 30
MAIN_ARMS = ("density", "random")  # on the skewed pool these get twice the seeds
ARMS = {
    "density": "By density",
    "random": "At random",
    "deduplicated": "Without duplicates, then at random",
    "equal": "Equal quotas",
    "ssp": "The least typical, with a floor (SSP)",
    "all": "All",
}


def run(options: Options) -> dict[str, Any]:
    os.environ["MINARI_DATASETS_PATH"] = str(options.runs / "datasets")
    rows = gathered(options, {"skewed": partial(_pool, SKEW), "balanced": partial(_pool, 0.0)})
    parts = [
        claim(
            "Skewed pool: a quarter by density",
            SUCCESS,
            rows["skewed"]["density"],
            None,
            {"a random quarter": rows["skewed"]["random"]},
        )
    ]
    return result_of(parts, rows)


def _pool(skew: float, options: Options) -> dict[str, Any]:
    seeds = []
    for seed in range(options.seed, options.seed + SEEDS * (2 if skew else 1)):
        name, draw = f"skew-{round(10 * skew)}-seed-{seed}", Random(seed)
        moves = [task for task in load_tasks("train", 30_000, seed) if task.family in FAMILIES]
        draw.shuffle(moves)
        tests_at = task_file(options.runs / f"{name}-tests.jsonl", moves[:TESTS])
        if not dataset_path(f"{name}-v0").exists():
            tasks_at = task_file(options.runs / f"{name}.jsonl", _skewed(moves[TESTS:], skew, draw))
            record("expert:search", f"{name}-v0", ENV, json.dumps(SYMBOLIC | {"tasks": tasks_at}), seed=seed)
        dataset = read_dataset(f"{name}-v0")
        chosen, row = _choices(embed_episodes(dataset)[0], seed), {}
        for arm in ARMS if skew and seed < options.seed + SEEDS else MAIN_ARMS:
            if not dataset_path(subset := f"{name}-{arm}-v0").exists():
                copy_episodes(dataset, sorted(chosen[arm]), subset)
            trained = clone(
                options.runs / f"{name}-{arm}", seed, ROLLOUTS, {"tasks": tests_at}, dataset=subset, held_out=0.0
            )
            row[arm] = fmean(successes(play(trained, {}, seed)))
        seeds.append(row | {"shares": chosen["shares"]})
    return {arm: [row[arm] for row in seeds if arm in row] for arm in seeds[0]}


def _skewed(tasks: list[Task], skew: float, draw: Random) -> list[Task]:
    """The objects follow Zipf's law. A task may be drawn again, and then plays in another apartment."""
    rank = {thing: place for place, thing in enumerate(draw.sample(TRAIN_CATEGORIES, len(TRAIN_CATEGORIES)), 1)}
    weights = [rank[task.goal["all"][0]["on"]["object"]] ** -skew for task in tasks]
    return [replace(task, id=str(n)) for n, task in enumerate(draw.choices(tasks, weights, k=EPISODES))]


def _choices(vectors: torch.Tensor, seed: int) -> dict[str, list[Any]]:
    draw, distinct = Random(seed), deduplicate(vectors, DUPLICATES, clusters=COARSE_CLUSTERS, seed=seed)
    found = density_prune(vectors[distinct], KEPT, clusters=CLUSTERS, neighbours=NEIGHBOURS, seed=seed)
    _, member_of, distances = cluster(vectors[distinct], CLUSTERS, seed)
    equal = farthest(member_of, distances, quotas(torch.ones(len(found.sizes)) / len(found.sizes), found.sizes, KEPT))
    _, member_of, distances = cluster(vectors, COARSE_CLUSTERS, seed)
    floor = farthest(member_of, distances, (member_of.bincount() * FLOOR * KEPT / len(vectors)).long())
    return {
        "density": distinct[found.kept].tolist(),
        "random": draw.sample(range(len(vectors)), KEPT),
        "deduplicated": draw.sample(distinct.tolist(), KEPT),
        "equal": distinct[equal].tolist(),
        "ssp": distances.index_fill(0, floor, 2).topk(KEPT).indices.tolist(),
        "all": [*range(len(vectors))],
        "shares": [found.shares.min().item(), found.shares.max().item()],
    }


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    rows = result["rows"]
    lines = [
        [label, *(shown(row[arm], SUCCESS) if arm in row else "" for row in rows.values())]
        for arm, label in ARMS.items()
    ]
    return {
        "claims": claims_table(result),
        "arms": markdown(["Kept", *(f"Success on a {name} pool, %" for name in rows)], lines),
    }

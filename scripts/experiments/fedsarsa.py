"""FedSARSA: the speed-up in the number of clients, the floor from their differences, a control task, and batching."""

import math
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, linear_regression
from typing import Any

import torch
from benchmarks.fedsarsa import CLIENTS, ENV, federation
from benchmarks.harness import threads

import rollhouse
from experiments.claims import (
    SEEDS,
    Options,
    Recipe,
    claim,
    claims_table,
    gathered,
    markdown,
    result_of,
)
from rollhouse.agents.fedsarsa.returns import client_returns
from rollhouse.envs.federated.random_mdp import RandomMDP
from rollhouse.runs.directory import Run

# A tenth of the paper's local steps, at ten times its step size.
LOCAL_STEPS = 2000
RULES = {"fixed": {"learning_rate": 0.1}, "decaying": {"learning_rate": 1.0, "decay_steps": 125}}
COUNTS, SPREADS, SPREAD_CLIENTS = (1, 10, 100), (0.0, 0.2, 1.0), 10
ERROR = "squared error"

CAR, CAR_CLIENTS, SOLVED = "MountainCar-v0", 10, -170
PHYSICS = {
    "unwrapped.force": [0.0009, 0.0009, 0.001, 0.001, 0.001, 0.001, 0.0011, 0.0011, 0.0012, 0.0012],
    "unwrapped.gravity": [0.0023, 0.0023, 0.0025, 0.0025, 0.0027, 0.0027, 0.0024, 0.0024, 0.0026, 0.0026],
}
# Each arm has the best step size of a grid: alone, the preset's would diverge.
CAR_ARMS: dict[str, dict[str, Any]] = {
    "federated": {"steps": 40_000},
    "alone": {"steps": 90_000, "federate": False, "learning_rate": 1.0, "rollout_steps": 20},
}


def run(options: Options) -> dict[str, Any]:
    rows = gathered(options, {"clients": _by_clients, "spread": _by_spread, "control": _control, "batching": _batching})
    return result_of(_claims(rows), rows)


def seeded_runs(recipe: Recipe, env: str, name: str, options: Options) -> list[Path]:
    return [recipe.train(env, options.runs / f"{name}-{seed}", seed) for seed in options.seeds()]


def benchmark_runs(options: Options, rule: str, clients: int, spread: float = 0.0, **more: Any) -> list[Path]:
    settings = {"num_envs": clients, "steps": clients * LOCAL_STEPS, "eval_episodes": 0, **RULES[rule], **more}
    recipe = Recipe("fedsarsa", "paper", settings | {"env_kwargs": {"kernel_spread": spread, "reward_spread": spread}})
    return seeded_runs(recipe, ENV, "-".join(map(str, [rule, clients, spread, *filter(None, more.values())])), options)


def _fixed_point(settings: Mapping[str, Any], clients: Sequence[int] = (0,)) -> torch.Tensor:
    env = RandomMDP(**settings["env_kwargs"])
    return env.fixed_point(settings["gamma"], settings["temperature"], settings["classes"], clients)


def error(run: Path) -> float:
    """The squared distance of a run's weights from the nominal client's exact fixed point."""
    weights = rollhouse.load(run).network.state_dict()["weights"]
    return float((weights - _fixed_point(Run(run).settings)).square().sum())


def _by_clients(options: Options) -> dict[str, Any]:
    return {rule: {str(n): [*map(error, benchmark_runs(options, rule, n))] for n in COUNTS} for rule in RULES}


def _by_spread(options: Options) -> dict[str, Any]:
    row = {}
    for spread in SPREADS:
        runs = benchmark_runs(options, "decaying", SPREAD_CLIENTS, spread)
        settings = Run(runs[0]).settings
        floor = (_fixed_point(settings, range(SPREAD_CLIENTS)) - _fixed_point(settings)).square().sum()
        row[f"{spread:g}"] = {"errors": [*map(error, runs)], "floor": float(floor)}
    return row


def car_runs(options: Options, arm: str, compress: float = 0.0) -> list[Path]:
    settings = {"num_envs": CAR_CLIENTS, "vary": PHYSICS, "eval_episodes": 0, "compress": compress}
    return seeded_runs(Recipe("fedsarsa", "cpu", settings | CAR_ARMS[arm]), CAR, f"car-{arm}-{compress:g}", options)


def car_steps(arm: str) -> int:
    """Of each client."""
    return CAR_ARMS[arm]["steps"] // CAR_CLIENTS


def training_return(run: Path, until: int) -> float:
    """Over the clients' episodes that ended in the 1,000 local steps before `until`."""
    rows = [
        row for row in Run(run).metrics() if 0 <= until - row["step"] / CAR_CLIENTS < 1000 and "train/return" in row
    ]
    return fmean([row["train/return"] for row in rows], [row["train/episodes"] for row in rows])


def _control(options: Options) -> dict[str, Any]:
    row = {}
    for arm in CAR_ARMS:
        runs, moments = car_runs(options, arm), range(1000, car_steps(arm) + 1, 100)
        reached = [next((at for at in moments if training_return(run, at) >= SOLVED), moments[-1]) for run in runs]
        kind = "own" if arm == "alone" else "shared"
        returns = torch.stack([client_returns(run, episodes=2, seed=options.seed)[kind] for run in runs]).mean(0)
        row[arm] = {"steps": reached, "returns": returns.tolist()}
    return row


def _batching(options: Options) -> list[float]:
    """In CPU time, which other work on the machine changes little. `benchmark.py fedsarsa` times it by the clock."""
    cpu, ratios = torch.device("cpu"), []
    with threads(1):
        batch, loop = federation([range(CLIENTS)], cpu), federation([[client] for client in range(CLIENTS)], cpu)
        for _ in range(SEEDS + 1):
            seconds = []
            for work, rounds in ((batch, 20), (loop, 1)):
                start = time.process_time()
                steps = sum(work() for _ in range(rounds))
                seconds.append((time.process_time() - start) / steps)
            ratios.append(seconds[1] / seconds[0])
    return ratios[1:]  # the first round allocates


def _claims(rows: Mapping[str, Any]) -> list[dict[str, Any]]:
    parts = []
    for rule, errors in rows.get("clients", {}).items():
        counts = [math.log(int(count)) for count in errors]
        slopes = [
            linear_regression(counts, [*map(math.log, seed)]).slope for seed in zip(*errors.values(), strict=True)
        ]
        name, metric = f"Error falls as 1/clients, {rule} step", "log-log slope"
        parts.append(claim(f"{name}: at most", metric, slopes, -0.8, higher_is_better=False))
        parts.append(claim(f"{name}: at least", metric, slopes, -1.2))
    for (lower, below), (spread, row) in pairwise(rows.get("spread", {}).items()):
        baseline = {f"spread {lower}": below["errors"]}
        parts.append(claim(f"The floor rises: spread {spread}", ERROR, row["errors"], baselines=baseline))
    if control := rows.get("control"):
        metric, alone = f"steps each to a return of {SOLVED}", {"alone": control["alone"]["steps"]}
        parts.append(
            claim("MountainCar: 10 clients learn sooner", metric, control["federated"]["steps"], None, alone, False)
        )
    if ratios := rows.get("batching"):
        parts.append(claim(f"{CLIENTS:,} clients in one batch", "speed over a loop's", ratios, 100))
    return parts


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    rows, found = result["rows"], {"claims": claims_table(result)}
    if errors := rows.get("clients"):
        lines = [[str(n), *(f"{fmean(errors[rule][str(n)]):.3g}" for rule in RULES)] for n in COUNTS]
        found["clients"] = markdown(["Clients", *(f"Error, {rule} step" for rule in RULES)], lines)
    if spreads := rows.get("spread"):
        floors = [f"{row['floor']:.3f}" for row in spreads.values()]
        found["spread"] = markdown(["Both spreads", *spreads], [["Exact floor", *floors]])
    if control := rows.get("control"):
        shared, alone = (control[arm]["returns"] for arm in CAR_ARMS)
        kinds = {
            f"Shared, after {car_steps('federated'):,} steps": shared,
            f"Its own, after {car_steps('alone'):,} alone": alone,
            "A client's gain": [a - b for a, b in zip(shared, alone, strict=True)],
        }
        lines = [[kind, f"{min(own):.0f}", f"{fmean(own):.0f}", f"{max(own):.0f}"] for kind, own in kinds.items()]
        found["control"] = markdown(["Return", "Lowest", "Mean", "Highest"], lines)
    return found

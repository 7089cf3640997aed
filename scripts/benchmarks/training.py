"""Whole training on a GPU, as CUDA graphs alone and compiled too. `ppo` on CartPole is set beside rejax.

The settings are the `cpu` preset's, or those with 4,096 envs and minibatches of 16,384 steps. The clock starts when
every graph is replayed, and "ready" is the time until then. Evaluation is off.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from benchmarks._gpu import device_settings, no_fallbacks, shrunk
from benchmarks._hooked import train_hooked
from benchmarks._jax import has_jax_peer, rejax_ppo
from benchmarks.harness import Enough, Options, Results, clock
from rollhouse.agents.ppo.agent import PPOConfig
from rollhouse.api.config import configure
from rollhouse.engine.config import Config

CARTPOLE, REARRANGE = "rollhouse/CartPole-v1", "LangRearrange-v0"
LARGE = {"num_envs": 4096, "minibatch_size": 16_384}
UPDATES_TO_CAPTURE = 8


class Row(NamedTuple):
    agent: str
    env: str
    aim: float  # steps a second on an H100
    large: bool = False


PARTS = {
    "ppo": [Row("ppo", CARTPOLE, 1.5e6), Row("ppo", CARTPOLE, 43e6, large=True)],
    "bc": [Row("bc", REARRANGE, 300e3), Row("bc", REARRANGE, 2e6, large=True)],
    "ppo-rearrange": [Row("ppo", REARRANGE, 1e6, large=True)],
    "hasac": [Row("hasac", "rollhouse/Spread-v0", 50e3)],
    "safedreamer": [Row("safedreamer", "rollhouse/SafePointGoal1-v0", 50e3)],
    "mazero": [Row("mazero", "rollhouse/Skirmish-v0", 20e3)],
}


def run(options: Options) -> Results:
    results = Results(options)
    for row in PARTS[options.part]:
        given = device_settings(options) | {"env": row.env, "steps": 10**12} | (LARGE if row.large else {})
        config = configure(row.agent, given, "cpu")
        name = f"{row.agent}, {row.env.removeprefix('rollhouse/')}, {config.num_envs} envs"
        if options.quick:
            config = type(config).from_settings(shrunk(config.to_settings(), 4) | _fewer_updates(config))
        if not config.rehearse:  # a rehearsal compiles nothing, so one of the two is enough
            measure(results, f"{name}, graphs alone", row.agent, replace(config, inductor="off"))
        measure(results, name, row.agent, replace(config, inductor="on"))
        results.compare(name, at_least=row.aim)
        if row.env == CARTPOLE:
            assert isinstance(config, PPOConfig)
            if has_jax_peer(results, f"{name}, rejax", "rejax"):
                work = rejax_ppo(config, iterations=options.pick(20, quick=1))
                results.race({f"{name}, rejax": work}, "steps/s", seconds=2.0)
            results.compare(name, f"{name}, rejax", at_least=2)
    return results


def measure(results: Results, name: str, agent: str, config: Config) -> None:
    device, (seconds, repeats) = results.options.device, results.options.pick((2.0, 5), quick=(0.0, 1))
    marks: list[tuple[int, float]] = []
    updates, start = 0, clock(device)

    def hook(_agent: Any, _rollout: Any, steps: int) -> None:
        nonlocal updates
        updates += steps >= getattr(config, "warmup_steps", 0)
        if updates >= UPDATES_TO_CAPTURE and (not marks or clock(device) - marks[-1][1] > seconds):
            marks.append((steps, clock(device)))
        if len(marks) > repeats:
            raise Enough

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with no_fallbacks():
        train_hooked(agent, config, hook)
    rates = [(steps - before) / (now - then) for (before, then), (steps, now) in pairwise(marks)]
    results.record(name, rates, "steps/s", settings=config.to_settings())
    results.record(f"{name}, ready", [marks[0][1] - start], "s")
    if device.type == "cuda":
        results.record(f"{name}, peak memory", [torch.cuda.max_memory_allocated(device) / 1e9], "GB")


def _fewer_updates(config: Config) -> dict[str, int]:
    return {name: 1 for name in ("updates", "epochs") if hasattr(config, name)}

"""Whole trainings by several libraries, which all report to the same referee after each update.

The clock starts before the envs and networks are built, and stops while the referee works. Imports and compilation come
first, off the clock. Peers always run on the CPU, which is the faster for networks this small.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import rollhouse
from benchmarks._hooked import train_hooked
from benchmarks.harness import Enough, Options, Results, clock, threads
from rollhouse.api.loading import LoadedPolicy
from rollhouse.engine.spec import EnvSpec
from rollhouse.envs.external.placement import usable_cores

EPISODES = 100

Act = Callable[[NDArray[np.float32]], NDArray[Any]]  # greedily, on a batch
Ended = NDArray[np.bool_]  # [T, N]: the steps of a rollout at which episodes ended
Verdict = Callable[["Referee", Act], bool]
Trainer = Callable[[Any, "Referee"], None]  # takes one of our configs


@dataclass
class Referee:
    """Keeps the clock, and stops training when `verdict` says so."""

    device: torch.device
    verdict: Verdict

    def __post_init__(self) -> None:
        self.marks: list[tuple[int, float]] = []  # steps and seconds after each update
        self.steps, self.seconds, self.stopped = 0, 0.0, False
        self.lengths: deque[int] = deque(maxlen=EPISODES)
        self._began: dict[int, int] = {}
        self._resumed = clock(self.device)

    def updated(self, ended: Ended, act: Act) -> None:
        self.seconds += clock(self.device) - self._resumed
        elapsed = self.steps // ended.shape[1]
        for step, env in np.argwhere(ended).tolist():
            self.lengths.append(elapsed + step + 1 - self._began.get(env, 0))
            self._began[env] = elapsed + step + 1
        self.steps += ended.size
        self.marks.append((self.steps, self.seconds))
        if self.verdict(self, act):
            self.stopped = True
            raise Enough
        self._resumed = clock(self.device)

    def passed_a_multiple_of(self, steps: int) -> bool:
        return self.steps // steps > (self.marks[-2][0] if len(self.marks) > 1 else 0) // steps


def mean_return(env_id: str, act: Act, seed: int) -> float:
    with rollhouse.make(env_id, num_envs=EPISODES, device="cpu") as env:
        step, running, total = env.reset(seed=seed), torch.ones(EPISODES, dtype=torch.bool), 0.0
        while running.any():
            step = env.step(torch.as_tensor(act(np.asarray(step.obs))))
            total += step.reward[running].sum().item()
            running &= ~step.done
    return total / EPISODES


def ours(agent: str) -> Trainer:
    def train(config: Any, referee: Referee) -> None:
        player = cache(lambda own: LoadedPolicy(own.policy, EnvSpec.of(own.env), own.env.device))

        def hook(learner: Any, rollout: Any, _: int) -> None:
            ended = (rollout["terminated"] | rollout["truncated"]).cpu().numpy()
            referee.updated(ended, lambda obs: player(learner).act(obs))

        train_hooked(agent, replace(config, device=str(referee.device)), hook)

    return train


def contest(train: Trainer, config: Any, options: Options, verdict: Verdict) -> Referee:
    with threads(config.threads), suppress(Enough):
        referee = Referee(options.device, verdict)
        train(config, referee)
    return referee


def steps_per_second(train: Trainer, config: Any, options: Options) -> float:
    """From the end of the second update after any warm-up, so that building and compiling don't count."""
    seconds = options.pick(1.5, quick=0.0)
    warm: list[tuple[int, float]] = []

    def verdict(referee: Referee, _: Act) -> bool:
        if len(warm) < 2 and referee.steps > getattr(config, "warmup_steps", 0):
            warm.append(referee.marks[-1])
        return len(warm) == 2 and referee.seconds - warm[1][1] > seconds

    referee = contest(train, replace(config, steps=1_000_000), options, verdict)
    return (referee.steps - warm[1][0]) / (referee.seconds - warm[1][1])


def race(
    results: Results, trainers: Mapping[str, Trainer], label: str, config: Any, unit: str, per_step: float = 1
) -> dict[str, int]:
    """Record each side's speed with its better thread count, and return those counts."""
    options = results.options
    counts = options.pick(sorted({1, usable_cores()}), quick=[1])
    rates: dict[tuple[str, int], list[float]] = {(side, count): [] for count in counts for side in trainers}
    for _ in range(options.pick(3, quick=1)):
        for (side, count), values in rates.items():
            values.append(per_step * steps_per_second(trainers[side], replace(config, threads=count), options))
    best = {side: max(counts, key=lambda count: statistics.median(rates[side, count])) for side in trainers}
    for side, count in best.items():
        results.record(f"{side}, {label}", rates[side, count], unit, threads=count)
    return best


def time_to_target(
    results: Results, name: str, train: Trainer, tunings: Mapping[str, Any], verdict: Verdict, seeds: int
) -> str:
    """Record the time under each of the settings, and return the name of the shortest.

    A seed that never gets there counts with its whole budget. Unless most do, there is no time to compare.
    """
    options, names = results.options, [f"{name}, {label}" for label in tunings]
    for label, config in zip(names, tunings.values(), strict=True):
        seeded = (replace(config, seed=seed) for seed in range(options.pick(seeds, quick=1)))
        referees = [contest(train, own, options, verdict) for own in seeded]
        seconds, steps, solved = zip(*((one.seconds, one.steps, one.stopped) for one in referees), strict=True)
        if 2 * sum(solved) > len(solved):
            results.record(
                label, seconds, "s", goal=verdict.__doc__, solved=solved, steps=steps, threads=config.threads
            )
        else:
            results.absent(label, f"{sum(solved)} of {len(solved)} seeds got there in {config.steps:,} steps")
    return min(names, key=lambda label: results.median(label) or math.inf)


def installed(results: Results, peers: Mapping[str, tuple[Trainer, str]]) -> dict[str, Trainer]:
    """The trainers whose modules are all there."""
    return {
        side: train
        for side, (train, modules) in peers.items()
        if all(results.has_peer(side, module) for module in modules.split())
    }

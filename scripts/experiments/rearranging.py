"""Scoring policies on LangRearrange, for the experiments that use it."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from rollhouse.api.config import one_run
from rollhouse.api.evaluation import prepare
from rollhouse.api.loading import read_checkpoint
from rollhouse.training.evaluator import Episode, ProgressCallback, run_episodes

ENV = "LangRearrange-v0"
Source = str | os.PathLike[str]


def play(
    source: Source, env_kwargs: Mapping[str, Any], seed: int, switch_off: Sequence[str] = (), **options: Any
) -> list[Episode]:
    with prepare(source, ENV, env_kwargs, **options) as setup, ProgressCallback(setup.episodes) as progress:
        for option in switch_off:
            setattr(setup.policy, option, False)
        return run_episodes(setup.env, setup.policy, setup.episodes, seed, callbacks=[progress])


def successes(episodes: Sequence[Episode]) -> list[int]:
    return [int(bool(episode.success)) for episode in episodes]


def training_cost(source: Source) -> dict[str, float]:
    run = one_run(source)
    checkpoint = read_checkpoint(run)
    threads = run.settings["threads"] or 2  # 0 leaves it to torch, which takes both cores of the machine in `hardware`
    return {"steps": checkpoint.step, "minutes": checkpoint.seconds / 60, "threads": threads}

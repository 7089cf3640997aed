"""Scoring a policy on new episodes, and the scores as lists for a claim."""

import os
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rollhouse.api.evaluation import prepare
from rollhouse.training.evaluator import Episode, ProgressCallback, run_episodes

TEST_SEED = 1_000_003  # so that these episodes are none of those that training evaluated on


def episodes_of(
    source: str | os.PathLike[str],
    count: int,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Episode]:
    with prepare(source, env, env_kwargs, episodes=count, **options) as setup, ProgressCallback(count) as progress:
        return run_episodes(setup.env, setup.policy, count, TEST_SEED, callbacks=[progress])


def returns(episodes: Sequence[Episode]) -> list[float]:
    return [episode.total_reward for episode in episodes]


def costs(episodes: Sequence[Episode]) -> list[float]:
    return [episode.cost or 0.0 for episode in episodes]


def mean_return(episodes: Sequence[Episode]) -> float:
    return fmean(returns(episodes))


def win_rate(episodes: Sequence[Episode]) -> float:
    return fmean(bool(episode.success) for episode in episodes)

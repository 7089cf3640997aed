"""Gathers what a report shows: each run's logs, a fresh evaluation of its policy, and clips of a few episodes."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from rollhouse.agents.evaluation import prepare
from rollhouse.agents.registry import MODELS, agent_class
from rollhouse.engine.agent import Agent
from rollhouse.engine.evaluator import Episode, ProgressWatcher, run_episodes, spread_tasks, summarise
from rollhouse.errors import InputError, RollhouseError
from rollhouse.runs.config import merge_env_kwargs
from rollhouse.runs.directory import Run
from rollhouse.runs.metrics import stream_metrics
from rollhouse.runs.progress import Progress
from rollhouse.runs.report.clips import choose, record
from rollhouse.runs.report.content import Exhibit, Group, Record
from rollhouse.runs.report.grouping import by_config
from rollhouse.runs.report.logs import is_number

MOST_TASKS = 1000  # unless more are asked for: a training split can hold 150,000
CLIP_BYTES = 5_000_000  # on the whole page
EXHIBIT_ENVS = 8
CLIPS, CLIPS_OF_TASKS = 3, 9  # different tasks deserve more, on a page about one config


def gather(
    sources: Mapping[str, Sequence[Run]], overrides: Mapping[str, Any], episodes: int | None, clips: int | None
) -> list[Group]:
    """What can't be evaluated or drawn becomes a note, unless `overrides` were given and suit no run at all."""
    configs = by_config(sources)
    groups, failures = [], []
    for title, runs in configs.items():
        group = Group(title, [])
        for name, run in runs.items():
            entry = Record(name, run.settings, stream_metrics(run.path))
            group.records.append(entry)
            group.notes += _unfinished(entry)
            if episodes == 0:
                continue
            kwargs = merge_env_kwargs(entry.settings["eval_env_kwargs"], overrides)
            if not group.exhibits:
                try:
                    group.exhibits = _exhibits(run, kwargs)
                except Exception as error:
                    group.notes.append(f"What {name} has learned could not be shown: {_cause(error)}")
            if entry.settings["agent"] in MODELS:  # it has no policy to score
                continue
            try:
                results = _evaluate(run, kwargs, episodes, group)
            except Exception as error:  # a user's env or agent can raise anything
                failures.append(f"{name} could not be evaluated: {_cause(error)}")
                group.notes.append(failures[-1])
                continue
            entry.summary = summarise(results)
            if clips != 0 and group.clips_from is None:
                group.clips_from = name
                chosen = choose(results, clips or (CLIPS_OF_TASKS if group.tasks and len(configs) == 1 else CLIPS))
                try:
                    _film(run, kwargs, chosen, CLIP_BYTES // len(configs), group)
                except Exception as error:
                    group.notes.append(f"Episodes of {title} could not be drawn: {_cause(error)}")
        groups.append(group)
    if overrides and len(failures) == sum(map(len, configs.values())):
        raise InputError(failures[0])
    return groups


def _evaluate(run: Run, kwargs: Mapping[str, Any], episodes: int | None, group: Group) -> list[Episode]:
    with prepare(run, env_kwargs=kwargs, episodes=episodes) as setup:
        count, splits = episodes or min(setup.episodes, MOST_TASKS), setup.env.task_splits
        group.env_kwargs, group.tasks = setup.env_kwargs, None if splits is None else len(splits)
        with ProgressWatcher(count) as progress:
            tasks = spread_tasks(setup.env, count)
            return run_episodes(setup.env, setup.policy, count, watchers=[progress], tasks=tasks)


def _exhibits(run: Run, kwargs: Mapping[str, Any]) -> list[Exhibit]:
    try:
        agent = agent_class(run.settings["agent"])
    except InputError:  # its evaluation will say so
        return []
    if inspect.getattr_static(agent, "exhibits") is inspect.getattr_static(Agent, "exhibits"):
        return []  # and no env is built for nothing
    with prepare(run, env_kwargs=kwargs, episodes=EXHIBIT_ENVS) as setup:
        return agent.exhibits(run.path, setup.policy, setup.env)


def _film(run: Run, kwargs: Mapping[str, Any], episodes: Sequence[Episode], budget: int, group: Group) -> None:
    with prepare(run, env_kwargs=kwargs, episodes=1) as setup, Progress("clips", len(episodes)) as progress:
        for clip in record(setup.env, setup.policy, episodes, budget):
            group.clips.append(clip)
            progress.update(len(group.clips))


def _unfinished(entry: Record) -> list[str]:
    done, planned = int(entry.logs["step"][-1, 0]) if entry.logs else 0, entry.settings.get("steps", 0)
    if is_number(done) and is_number(planned) and done < planned:
        return [f"{entry.name} has logged {done:,} of its {planned:,} steps."]
    return []


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, RollhouseError) else f"{type(error).__name__}: {error}"

"""Gathers what a report shows: each run's logs, a fresh evaluation of its policy, and clips of a few episodes."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from rollhouse.api.clips import choose, record
from rollhouse.api.evaluation import Evaluation, held_out_kwargs, prepare
from rollhouse.api.input_files import require_unchanged
from rollhouse.api.registry import MODELS, agent_class
from rollhouse.credentials import redacted
from rollhouse.engine.agent import Agent
from rollhouse.engine.config import merge_env_kwargs
from rollhouse.engine.report_section import ReportSection
from rollhouse.errors import InputError, RollhouseError, UntrustedError
from rollhouse.ids import TASK_FILTERS
from rollhouse.runs.directory import Run
from rollhouse.runs.metrics import stream_metrics
from rollhouse.runs.progress import Progress
from rollhouse.runs.report.content import Group, Record
from rollhouse.runs.report.formats import score
from rollhouse.runs.report.grouping import by_config
from rollhouse.runs.report.logs import is_number
from rollhouse.training.evaluator import Episode, ProgressCallback, run_episodes, summarise

MAX_TASKS = 1000  # unless more are asked for: a training split can hold 150,000
CLIP_BYTES = 5_000_000  # on the whole page
SECTION_ENVS = 8
CLIPS, CLIPS_OF_TASKS = 3, 9  # different tasks deserve more, on a page about one config


def gather(
    sources: Mapping[str, Sequence[Run]], overrides: Mapping[str, Any], episodes: int | None, clips: int | None
) -> list[Group]:
    """Evaluate and render the runs. A failure becomes a note, unless `overrides` were given and fail in every run."""
    configs = by_config(sources)
    groups, failures = list[Group](), list[str]()
    for title, runs in configs.items():
        groups.append(group := Group(title, []))
        evaluated = {}
        for name, run in runs.items():
            group.records.append(entry := Record(name, redacted(run.settings), _rows(run)))
            group.notes += _unfinished(entry)
            if episodes == 0:
                continue
            if not group.report_sections:
                with _note_on_error(f"What {name} has learned could not be shown", group.notes):
                    group.report_sections = _agent_sections(run, overrides)
            if entry.settings["agent"] in MODELS:  # it has no policy to score
                continue
            with _note_on_error(f"{name} could not be evaluated", group.notes, failures):
                evaluated[name] = _evaluate(run, overrides, episodes, group)
        _score(group, evaluated)
        if clips != 0 and (name := next((entry.name for entry in group.records if entry.summary), "")):
            group.clips_from, count = name, CLIPS_OF_TASKS if group.tasks and len(configs) == 1 else CLIPS
            with _note_on_error(f"Episodes of {title} could not be drawn", group.notes):
                chosen = choose(evaluated[name].episodes, clips or count)
                _record_clips(runs[name], overrides, chosen, CLIP_BYTES // len(configs), group)
    if overrides and len(failures) == sum(map(len, configs.values())):
        raise InputError(failures[0])
    return groups


class _Evaluated(NamedTuple):
    step: int  # of the checkpoint
    episodes: list[Episode]


def _rows(run: Run) -> Iterator[dict[str, Any]]:
    """A run's metrics. A fitted model's `train/` ones are left out, since they score the data's policy."""
    is_model = run.settings["agent"] in MODELS
    for row in stream_metrics(run.path):
        yield {name: value for name, value in row.items() if not name.startswith("train/")} if is_model else row


def _prepare(run: Run, overrides: Mapping[str, Any], episodes: int | None) -> AbstractContextManager[Evaluation]:
    """Apply the run's `eval_env_kwargs`, except its split: that was the validation set for the best checkpoint."""
    own = run.settings["eval_env_kwargs"]
    if held_out_kwargs(run.settings["env"]):
        own = {name: value for name, value in own.items() if name not in ("split", *TASK_FILTERS)}
    kwargs = merge_env_kwargs(own, overrides)
    require_unchanged(run, {"eval_env_kwargs": {key: value for key, value in kwargs.items() if key not in overrides}})
    return prepare(run, env_kwargs=kwargs, episodes=episodes, held_out=True)


def _evaluate(run: Run, overrides: Mapping[str, Any], episodes: int | None, group: Group) -> _Evaluated:
    with _prepare(run, overrides, episodes) as setup:
        count, splits = episodes or min(setup.episodes, MAX_TASKS), setup.env.task_splits
        group.env_kwargs = redacted({"env_kwargs": setup.env_kwargs})["env_kwargs"]
        group.split, group.tasks = setup.split, None if splits is None else len(splits)
        with ProgressCallback(count) as progress:
            return _Evaluated(
                setup.source.step or 0, run_episodes(setup.env, setup.policy, count, callbacks=[progress])
            )


def _score(group: Group, evaluated: Mapping[str, _Evaluated]) -> None:
    """Summarise each seed. One that has trained less than the others is left out, or it would bias their mean."""
    furthest = max((own.step for own in evaluated.values()), default=0)
    for entry in (entry for entry in group.records if entry.name in evaluated):
        step, summary = evaluated[entry.name].step, summarise(evaluated[entry.name].episodes)
        if step == furthest or (step and _used_its_time(entry)):
            entry.summary = summary
            if step < entry.latest("step"):
                group.notes.append(f"The checkpoint of {entry.name} is from step {step:,}.")
        else:
            behind = f"its checkpoint is from step {step:,}, and the furthest from {furthest:,}"
            alone = f"Alone it has a return of {score(summary['return_mean'])}."
            group.notes.append(f"{entry.name} is left out of the scores: {behind}. {alone}")


def _used_its_time(entry: Record) -> bool:
    return 0 < 60 * entry.settings.get("max_minutes", 0) <= entry.latest("seconds") + 0.001  # the log rounds


def _agent_sections(run: Run, overrides: Mapping[str, Any]) -> list[ReportSection]:
    try:
        agent = agent_class(run.settings["agent"])
    except InputError:  # its evaluation will say so
        return []
    if inspect.getattr_static(agent, "report_sections") is inspect.getattr_static(Agent, "report_sections"):
        return []  # and no env is built for nothing
    with _prepare(run, overrides, SECTION_ENVS) as setup:
        return agent.report_sections(run.path, setup.policy, setup.env)


def _record_clips(
    run: Run, overrides: Mapping[str, Any], episodes: Sequence[Episode], budget: int, group: Group
) -> None:
    with _prepare(run, overrides, 1) as setup, Progress("clips", len(episodes)) as progress:
        for clip in record(setup.env, setup.policy, episodes, budget):
            group.clips.append(clip)
            progress.update(len(group.clips))


def _unfinished(entry: Record) -> list[str]:
    done, planned = int(entry.latest("step")), entry.settings.get("steps", 0)
    if is_number(planned) and done < planned:
        return [f"{entry.name} has logged {done:,} of its {planned:,} steps."]
    return []


@contextmanager
def _note_on_error(failure: str, *notes: list[str]) -> Iterator[None]:
    try:
        yield
    except UntrustedError:
        raise
    except Exception as error:  # a user's env or agent can raise anything
        cause = str(error) if isinstance(error, RollhouseError) else f"{type(error).__name__}: {error}"
        for own in notes:
            own.append(redacted({"note": f"{failure}: {cause}"})["note"])

"""The shipped task sets, by name."""

from collections.abc import Sequence
from functools import cache

from rollhouse.envs.rearrange.tasks.evaluation import SPLITS, STAGES, evaluation_tasks
from rollhouse.envs.rearrange.tasks.extra import EXTRA_SPLITS, extra_tasks
from rollhouse.envs.rearrange.tasks.families import FAMILIES
from rollhouse.envs.rearrange.tasks.open_set.generation import open_set
from rollhouse.envs.rearrange.tasks.table import TaskSet, tabulate
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.envs.rearrange.tasks.training import training_set
from rollhouse.errors import InputError, unknown_name


def chosen_families(families: str | Sequence[str] | None) -> frozenset[str]:
    """The env's `families` argument, checked. None means all."""
    if families is None:
        return frozenset(FAMILIES)
    names = [families] if isinstance(families, str) else families
    if not isinstance(names, Sequence) or not names:
        raise InputError(f"families must list one or more of {', '.join(FAMILIES)}; it is {families!r}")
    for name in names:
        if not isinstance(name, str) or name not in FAMILIES:
            raise unknown_name("family", name, FAMILIES)
    return frozenset(names)


def shipped_tasks(split: str, families: frozenset[str], instructions: int | None = None) -> TaskSet:
    """`families` narrows only "train", and `instructions` that and "open", so that neither shrinks an evaluation."""
    if instructions is not None and (type(instructions) is not int or instructions < 1):
        raise InputError(f"instructions must be a whole number from 1, not {instructions!r}")
    if split == "train":
        return training_set(families, instructions) if instructions else training_set(families)
    if split == "open":
        return open_set().first(instructions) if instructions else open_set()
    parts = [*SPLITS, *EXTRA_SPLITS, "extra"]
    names = ["train", "open", *STAGES, *parts, *(f"validation/{name}" for name in parts)]
    if not isinstance(split, str) or (split not in names and split.removeprefix("test/") not in parts):
        raise unknown_name("split", split, names)
    stage, _, name = (f"test/{split}" if split in parts else split).partition("/")
    return _evaluation_set(stage, name)


def held_out_tasks(stage: str, split: str) -> tuple[Task, ...]:
    """The tasks of any one split of "validation" or "test"."""
    return extra_tasks(stage, split) if split in EXTRA_SPLITS else evaluation_tasks(stage, split)


@cache
def _evaluation_set(stage: str, name: str) -> TaskSet:
    splits = {"": list(SPLITS), "extra": list(EXTRA_SPLITS)}.get(name, [name])
    return tabulate([task for split in splits for task in held_out_tasks(stage, split)])

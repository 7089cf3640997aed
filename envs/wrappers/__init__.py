"""Wrappers from a batched env to a batched env, and `wrap`, which applies them by name."""

import inspect
from collections.abc import Sequence

from rollhouse.engine.env import BatchedEnv, Wrapper
from rollhouse.envs.wrappers.embedding import GoalVector, TreeText
from rollhouse.envs.wrappers.motif import MotifReward
from rollhouse.envs.wrappers.observations import Blank, TextAsBytes
from rollhouse.envs.wrappers.repeat import ActionRepeat
from rollhouse.envs.wrappers.sequence import SelectTask, TaskSequence
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import resolve

__all__ = [
    "WRAPPERS",
    "ActionRepeat",
    "Blank",
    "GoalVector",
    "MotifReward",
    "SelectTask",
    "TaskSequence",
    "TextAsBytes",
    "TreeText",
    "wrap",
]

WRAPPERS: dict[str, type[Wrapper]] = {
    "action-repeat": ActionRepeat,
    "blank": Blank,
    "c3": GoalVector,
    "motif": MotifReward,
    "recat": TreeText,
    "select-task": SelectTask,
    "task-sequence": TaskSequence,
    "text-as-bytes": TextAsBytes,
}


def wrap(env: BatchedEnv, specs: Sequence[str]) -> BatchedEnv:
    """Apply each `NAME[:ARG]` or `module:Name[:ARG]`, the first innermost. ARG reaches the wrapper as a string."""
    for spec in [specs] if isinstance(specs, str) else specs:
        env = _apply(env, spec)
    return env


def for_evaluation(specs: Sequence[str]) -> list[str]:
    """A run's wrappers without what serves training alone: shaped rewards, and noise."""
    named = [(WRAPPERS.get(spec.partition(":")[0]), spec) for spec in specs]
    return [f"{spec},noise=0" if kind is GoalVector else spec for kind, spec in named if kind is not MotifReward]


def _apply(env: BatchedEnv, spec: str) -> BatchedEnv:
    name, *rest = spec.split(":")
    if name in WRAPPERS:
        wrapper = WRAPPERS[name]
    elif rest and name.replace(".", "_").isidentifier() and rest[0].isidentifier():
        try:
            wrapper = resolve(f"{name}:{rest.pop(0)}")
        except InputError as error:
            raise InputError(f"{unknown_name('wrapper', name, WRAPPERS)} (as module:Name, {error})") from None
    else:
        raise unknown_name("wrapper", name, WRAPPERS)
    arguments = [":".join(rest)] if rest else []
    try:
        inspect.signature(wrapper).bind(env, *arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot apply the wrapper {spec!r}: {error}") from None
    wrapped = wrapper(env, *arguments)
    if not isinstance(wrapped, BatchedEnv):
        raise InputError(f"the wrapper {spec!r} gave a {type(wrapped).__name__}, and should give a BatchedEnv")
    return wrapped

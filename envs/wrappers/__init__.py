"""Wrappers from a batched env to a batched env, and `wrap`, which applies them by name."""

import inspect
from collections.abc import Sequence
from typing import Any

from rollhouse.engine.env import BatchedEnv, Wrapper
from rollhouse.envs.wrappers.actions import ActionScale
from rollhouse.envs.wrappers.attacks import FGSM, PGD, LinkPGD, aim_attacks
from rollhouse.envs.wrappers.defences import AnyResolution, FilterLinks, ObjectSlots, Purify
from rollhouse.envs.wrappers.disturbances import BadLinks, Blur, Fog, Masked, Noise, Occlusion, Resize
from rollhouse.envs.wrappers.embedding import GoalVector, TreeText
from rollhouse.envs.wrappers.filters import Filter
from rollhouse.envs.wrappers.motif import MotifReward
from rollhouse.envs.wrappers.observations import Blank, TextAsBytes
from rollhouse.envs.wrappers.repeat import ActionRepeat
from rollhouse.envs.wrappers.restoring import NarrowLink, Restore
from rollhouse.envs.wrappers.sequence import SelectTask, TaskSequence
from rollhouse.envs.wrappers.shaping import LearnedShaping, Shaping
from rollhouse.envs.wrappers.terms import typed_arguments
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
    "wrap_gymnasium",
]

WRAPPERS: dict[str, type[Wrapper]] = {
    "action-repeat": ActionRepeat,
    "action-scale": ActionScale,
    "atop": Purify,
    "bad-links": BadLinks,
    "bilevel": LearnedShaping,
    "blank": Blank,
    "blur": Blur,
    "c3": GoalVector,
    "fgsm": FGSM,
    "fog": Fog,
    "fps": Restore,
    "good-at": FilterLinks,
    "idempotent-codec": NarrowLink,
    "lgpl": ObjectSlots,
    "link-pgd": LinkPGD,
    "mask": Masked,
    "motif": MotifReward,
    "noise": Noise,
    "occlusion": Occlusion,
    "pac-fno": AnyResolution,
    "pgd": PGD,
    "recat": TreeText,
    "resize": Resize,
    "select-task": SelectTask,
    "shaping": Shaping,
    "task-sequence": TaskSequence,
    "text-as-bytes": TextAsBytes,
}


def wrap(env: BatchedEnv, specs: Sequence[str], policy: Any = None) -> BatchedEnv:
    """Apply each `NAME[:ARG]` or `module:Name[:ARG]`, the first innermost. ARG reaches your own as a string.

    Attacks are aimed at `policy`, which is what `rollhouse.load` gives. It leaves any action repeat to the result.
    """
    for spec in [specs] if isinstance(specs, str) else specs:
        env = _apply(env, spec)
    if policy is not None:
        aim_attacks(env, policy)
        if env.action_repeat > 1 and hasattr(policy, "action_repeat"):
            policy.action_repeat = 1
    return env


def wrap_gymnasium(env: Any, specs: Sequence[str], policy: Any = None) -> Any:
    """`wrap` for one Gymnasium env, or one PettingZoo parallel env. The result is an env of the same kind."""
    from rollhouse.envs.export import to_gymnasium, to_pettingzoo
    from rollhouse.envs.registry import make

    batch = wrap(make(lambda: env, device=getattr(policy, "device", "cpu"), workers=0), specs, policy)
    return (to_pettingzoo if batch.team else to_gymnasium)(batch, render_mode=getattr(env, "render_mode", None))


def for_evaluation(specs: Sequence[str]) -> list[str]:
    """A run's wrappers without what serves training alone: a class's `for_evaluation` changes its spec, or drops it."""
    changed = (getattr(WRAPPERS.get(spec.partition(":")[0]), "for_evaluation", str)(spec) for spec in specs)
    return [spec for spec in changed if spec is not None]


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
    arguments, terms = [":".join(rest)] if rest else [], {}
    has_terms = name in WRAPPERS and len(inspect.signature(wrapper).parameters) > 2
    if arguments and (has_terms or (isinstance(wrapper, type) and issubclass(wrapper, Filter))):
        terms = typed_arguments(name, wrapper, arguments.pop())
    try:
        inspect.signature(wrapper).bind(env, *arguments, **terms)
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot apply the wrapper {spec!r}: {error}") from None
    wrapped = wrapper(env, *arguments, **terms)
    if not isinstance(wrapped, BatchedEnv):
        raise InputError(f"the wrapper {spec!r} gave a {type(wrapped).__name__}, and should give a BatchedEnv")
    return wrapped

"""Wrappers from a batched env to a batched env, and `wrap`, which applies them by name."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rollhouse.engine.env import BatchedEnv
from rollhouse.envs.text_as_bytes import TextAsBytes
from rollhouse.envs.wrappers.filters import Filter
from rollhouse.envs.wrappers.layers import aim_attacks
from rollhouse.envs.wrappers.motif import MotifReward
from rollhouse.envs.wrappers.observations import Blank
from rollhouse.envs.wrappers.repeat import ActionRepeat
from rollhouse.envs.wrappers.terms import typed_arguments
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import Registry, lazy_exports, resolve

if TYPE_CHECKING:
    from rollhouse.methods.c3.wrapper import GoalVector
    from rollhouse.methods.forgetting.wrappers import SelectTask, TaskSequence
    from rollhouse.methods.recat.wrapper import TreeText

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

WRAPPERS = Registry(
    {
        "action-repeat": "rollhouse.envs.wrappers.repeat:ActionRepeat",
        "action-scale": "rollhouse.envs.wrappers.actions:ActionScale",
        "atop": "rollhouse.methods.atop.wrapper:AToPWrapper",
        "bad-links": "rollhouse.methods.attacks.wrappers:BadLinks",
        "bilevel": "rollhouse.methods.bilevel.wrapper:BilevelWrapper",
        "blank": "rollhouse.envs.wrappers.observations:Blank",
        "blur": "rollhouse.envs.wrappers.disturbances:Blur",
        "c3": "rollhouse.methods.c3.wrapper:GoalVector",
        "fgsm": "rollhouse.methods.attacks.wrappers:FGSM",
        "fog": "rollhouse.envs.wrappers.disturbances:Fog",
        "fps": "rollhouse.methods.fps.wrapper:FPSWrapper",
        "good-at": "rollhouse.methods.good_at.wrapper:GoodATWrapper",
        "idempotent-codec": "rollhouse.methods.idempotent_codec.wrapper:IdempotentCodecWrapper",
        "lgpl": "rollhouse.methods.lgpl.wrapper:LGPLWrapper",
        "link-pgd": "rollhouse.methods.attacks.wrappers:LinkPGD",
        "mask": "rollhouse.envs.wrappers.disturbances:Masked",
        "motif": "rollhouse.envs.wrappers.motif:MotifReward",
        "noise": "rollhouse.envs.wrappers.disturbances:Noise",
        "occlusion": "rollhouse.envs.wrappers.disturbances:Occlusion",
        "pac-fno": "rollhouse.methods.pac_fno.wrapper:PacFNOWrapper",
        "pgd": "rollhouse.methods.attacks.wrappers:PGD",
        "recat": "rollhouse.methods.recat.wrapper:TreeText",
        "resize": "rollhouse.envs.wrappers.disturbances:Resize",
        "select-task": "rollhouse.methods.forgetting.wrappers:SelectTask",
        "shaping": "rollhouse.methods.bilevel.wrapper:Shaping",
        "task-sequence": "rollhouse.methods.forgetting.wrappers:TaskSequence",
        "text-as-bytes": "rollhouse.envs.text_as_bytes:TextAsBytes",
    }
)
__getattr__ = lazy_exports(
    __name__,
    {
        "GoalVector": "methods.c3.wrapper",
        "SelectTask": "methods.forgetting.wrappers",
        "TaskSequence": "methods.forgetting.wrappers",
        "TreeText": "methods.recat.wrapper",
    },
)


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

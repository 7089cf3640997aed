"""A policy that was trained under action repeat, in an env that doesn't repeat."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from rollhouse.engine.agent import Decision, Policy
from rollhouse.engine.env import Step
from rollhouse.engine.tensors import Tensors, tree_map, where_rows

_ACTION, _LEFT = "held_action", "held_steps_left"
_REPEAT = re.compile(r"(?:action-repeat|rollhouse\.envs\.wrappers(?:\.repeat)?:ActionRepeat):(\d+)")


def action_repeat_of(wrap: Sequence[str]) -> int:
    """The total action repeat of a list of wrappers."""
    return math.prod(int(found[1]) for found in map(_REPEAT.fullmatch, wrap) if found)


@dataclass
class RepeatedPolicy:
    """Frame skip around a `Policy`: it asks `policy` only at every `times`-th step of each row's episode."""

    policy: Policy
    times: int

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        return self.policy.initial_memory(rows, device)

    def forget(self, memory: Tensors, rows: Tensor) -> Tensors:
        own, held = _split(memory)
        return (self.policy.forget(own, rows) if own else {}) | held | ({_LEFT: held[_LEFT] * ~rows} if held else {})

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        own, held = _split(memory)
        left = held.get(_LEFT, torch.zeros_like(key))
        due = left == 0
        if due.all():
            decision = self.policy.act(step, own, key, greedy)
            action, own = decision.action, decision.memory
        elif due.any():  # only those rows, so that the others' memory sees the steps that it saw in training
            own, rows = self.policy.drop_caches(own), due.nonzero()[:, 0]
            decision = self.policy.act(_rows_of(step, rows), tree_map(lambda part: part[rows], own), key[rows], greedy)
            fresh = self.policy.drop_caches(decision.memory)
            own = tree_map(lambda old, new: old.index_copy(0, rows, new), own, fresh)
            action = held[_ACTION].index_copy(0, rows, decision.action)
        else:
            action = held[_ACTION]
        left = where_rows(due, torch.full_like(left, self.times), left) - 1
        return Decision(action.clone(), own | {_ACTION: action, _LEFT: left})


def repeating(policy: Policy, times: int) -> Policy | RepeatedPolicy:
    """`policy`, with each of its actions repeated for `times` steps."""
    return policy if times == 1 else RepeatedPolicy(policy, times)


def _split(memory: Tensors) -> tuple[Tensors, Tensors]:
    held = {name: memory[name] for name in (_ACTION, _LEFT) if name in memory}
    return {name: part for name, part in memory.items() if name not in held}, held


def _rows_of(step: Step, rows: Tensor) -> Step:
    present = {entry.name: value for entry in fields(step) if (value := getattr(step, entry.name)) is not None}
    return replace(step, **{name: tree_map(lambda part: part[rows], value) for name, value in present.items()})

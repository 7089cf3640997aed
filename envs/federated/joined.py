"""Several batches with the same spaces, concatenated into one."""

import math
from collections.abc import Sequence
from dataclasses import fields
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, prefixed, section

_FIELDS = [field.name for field in fields(Step)]
_BLANKS = {"score": math.nan, "action_mask": True}  #  for a part that doesn't report a field yet; else 0


class ConcatEnv(BatchedEnv):
    """Row i is seeded as it would be in a single batch."""

    def __init__(self, parts: Sequence[BatchedEnv]) -> None:
        self.parts, first = parts, parts[0]
        for part in parts[1:]:
            EnvSpec.of(first).require_fit(EnvSpec.of(part), "the clients' envs must have the same spaces")
        ends = list(accumulate((part.num_envs for part in parts), initial=0))
        self._rows = [slice(*pair) for pair in pairwise(ends)]
        self.num_envs, self.device, self.action_repeat = ends[-1], first.device, first.action_repeat
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.state_space, self.team = first.state_space, first.team
        self.capturable = all(part.capturable for part in parts)
        limits = [part.max_episode_steps for part in parts if part.max_episode_steps]
        self.max_episode_steps = max(limits) if len(limits) == len(parts) else None

    def reset(
        self, *, seed: int | Tensor | None = None, mask: Tensor | None = None, task: Tensor | None = None
    ) -> Step:
        steps = []
        for part, rows in self._prepared():
            own = seed + rows.start if isinstance(seed, int) else _some(seed, rows)
            steps.append(part.reset(seed=own, mask=_some(mask, rows), task=_some(task, rows)))
        return _join(steps)

    def step(self, actions: Tensor, active: Tensor | None = None) -> Step:
        return _join([part.step(actions[rows], _some(active, rows)) for part, rows in self._prepared()])

    def state_dict(self) -> Tensors:
        return {k: v for i, part in enumerate(self.parts) for k, v in prefixed(str(i), part.state_dict()).items()}

    def load_state_dict(self, state: Tensors) -> Step | None:
        views = [part.load_state_dict(section(str(index), state)) for index, part in enumerate(self.parts)]
        restarted = [view for view in views if view is not None]
        return _join(restarted) if restarted else None

    def close(self) -> None:
        for part in self.parts:
            part.close()

    def _prepared(self) -> list[tuple[BatchedEnv, slice]]:
        for part in self.parts:
            part.autoreset, part.keep_final = self.autoreset, self.keep_final
        return list(zip(self.parts, self._rows, strict=True))


def _some(values: Tensor | None, rows: slice) -> Tensor | None:
    return None if values is None else values[rows]


def _join(steps: Sequence[Step]) -> Step:
    rows = [len(step.reward) for step in steps]
    return Step(*(_concatenated([getattr(s, name) for s in steps], rows, _BLANKS.get(name, 0)) for name in _FIELDS))


def _concatenated(values: list[Any], rows: list[int], blank: float) -> Any:
    given = next((value for value in values if value is not None), None)
    if given is None:
        return None
    if isinstance(given, dict):
        shared = [key for key in given if all(key in value for value in values)]
        return {key: torch.cat([value[key] for value in values]) for key in shared}
    parts = zip(values, rows, strict=True)
    return torch.cat([given.new_full((n, *given.shape[1:]), blank) if part is None else part for part, n in parts])

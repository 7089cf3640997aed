"""One env as a sequence of tasks, with a setting for how much each differs from the one before."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.config import check_fields, setting
from rollhouse.engine.env import BatchedEnv, Step, Wrapper
from rollhouse.engine.tensors import Obs, Tensors, prefixed, section
from rollhouse.envs.wrappers.layers import layers
from rollhouse.envs.wrappers.terms import with_terms_of
from rollhouse.errors import InputError


@runtime_checkable
class Sequenced(Protocol):
    """An env or wrapper that `task_steps` can train on."""

    task_count: int

    def select_task(self, index: int) -> None:
        """Show this task in every row, from the next `reset` or `step`."""


@dataclass
class Design:
    """How a sequence of tasks is drawn."""

    tasks: int = setting(2, "How many tasks.", 1, 100)
    size: int = setting(0, "p, the length of an observation; 0 keeps the env's own.", 0, 4096)
    dissimilarity: float = setting(0.5, "The share of those dimensions that changes from one task to the next.", 0, 1)
    mode: Literal["rotate", "permute"] = setting("rotate", "How they change.")
    seed: int = setting(0, "Seeds the changes.", 0, 2**62)

    def __post_init__(self) -> None:
        check_fields(self)

    def dimensions(self, inputs: int) -> tuple[int, int]:
        """The lifted size p, and the m dimensions of it that change, for observations of `inputs` numbers."""
        size = self.size or inputs
        if size < inputs:
            raise InputError(f"size must be at least the observation's {inputs} numbers, not {size}")
        return size, round(self.dissimilarity * size)

    def maps(self, inputs: int, draws: range = range(1)) -> Tensor:
        """`[draws, tasks, inputs, p]` with orthonormal rows, in float64. Task k shows x as `x @ maps[draw, k]`."""
        size, changed = self.dimensions(inputs)
        key = random.fold(torch.tensor(random.derive_seed(self.seed, "task sequence")), torch.tensor(draws))
        if size == inputs:  # so that the first task is the env itself
            maps = [torch.eye(size, dtype=torch.float64).expand(len(key), -1, -1)]
        else:
            maps = [_haar(random.fold(key, 0), size, inputs).mT]
        change = _rotated if self.mode == "rotate" else _permuted
        for task in range(1, self.tasks):
            maps.append(change(maps[-1], random.fold(key, task), changed) if changed else maps[-1])
        return torch.stack(maps, 1)


def _haar(key: Tensor, rows: int, columns: int) -> Tensor:
    """The first columns of a uniform orthogonal matrix, reflections included, for each key."""
    q, r = torch.linalg.qr(random.normal(key, rows * columns).double().view(-1, rows, columns))
    return q * r.diagonal(dim1=1, dim2=2).sign().unsqueeze(1)  # LAPACK's own signs are not uniform


def _rotated(maps: Tensor, key: Tensor, changed: int) -> Tensor:
    """Times U diag(Q, I) Uᵀ, which is I + V (Q − I) Vᵀ for the first columns V of U."""
    subspace, turn = _haar(random.fold(key, 0), maps.shape[-1], changed), _haar(random.fold(key, 1), changed, changed)
    inside = maps @ subspace
    return maps + (inside @ turn - inside) @ subspace.mT


def _permuted(maps: Tensor, key: Tensor, changed: int) -> Tensor:
    chosen = random.permutation(random.fold(key, 0), maps.shape[-1])[:, :changed]
    shuffled = chosen.gather(1, random.permutation(random.fold(key, 1), changed))
    order = torch.arange(maps.shape[-1]).repeat(len(key), 1).scatter(1, chosen, shuffled)
    return maps.take_along_dim(order.unsqueeze(1), 2)


class TaskSequence(Wrapper):
    """Show a vector observation through a new rotation in each task (task-sequence[:tasks=2,size=64,...])."""

    @with_terms_of(Design)
    def __init__(self, env: BatchedEnv, **terms: Any) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, spaces.Box) or space.dtype is None or space.dtype.kind != "f":
            raise InputError(f"task-sequence needs a Box of floats, as --wrap flatten makes, and the env has {space}")
        self.design = Design(**terms)
        self.inputs, self.task_count = spaces.flatdim(space), self.design.tasks
        self._maps = self.design.maps(self.inputs)[0].float().to(env.device)
        self._task = torch.zeros(1, dtype=torch.int64, device=env.device)  # a tensor, so that a graph sees it move
        # A rotation keeps lengths. The margin is for rounding.
        reach = 1.001 * np.linalg.norm(np.maximum(abs(space.low), abs(space.high)).astype(np.float64))
        bound = np.float32(reach if reach < 1e30 else np.inf)
        self.observation_space = spaces.Box(-bound, bound, (self._maps.shape[-1],), np.float32)
        if env.team:
            self.team = replace(env.team, observation_spaces=(self.observation_space,) * len(env.team))

    def select_task(self, index: int) -> None:
        self._task.fill_(_checked_task(index, self.task_count))

    def transform(self, step: Step) -> Step:
        final_obs = None if step.final_obs is None else self._shown(step.final_obs)
        return replace(step, obs=self._shown(step.obs), final_obs=final_obs)

    def _shown(self, obs: Obs) -> Tensor:
        assert isinstance(obs, Tensor)
        rows = obs.shape[: 2 if self.team else 1]
        return obs.reshape(*rows, self.inputs) @ self._maps.index_select(0, self._task)[0]

    def state_dict(self) -> Tensors:
        return prefixed("env", self.env.state_dict()) | {"task": self._task.clone()}

    def load_state_dict(self, state: Tensors) -> Step | None:
        self._task.copy_(state["task"])
        return super().load_state_dict(section("env", state))


class SelectTask(Wrapper):
    """Show task K of a sequence, counted from 0, in place of its first (select-task:K)."""

    def __init__(self, env: BatchedEnv, task: int | str) -> None:
        super().__init__(env)
        sequence = sequence_in(env, "select-task")
        sequence.select_task(_checked_task(task, sequence.task_count))


def sequence_in(env: BatchedEnv, user: str) -> Sequenced:
    """The outermost layer of `env` that has tasks."""
    for layer in layers(env):
        if isinstance(layer, Sequenced):
            return layer
    raise InputError(f"{user} needs an env with a sequence of tasks, as --wrap task-sequence makes")


def _checked_task(task: int | str, count: int) -> int:
    if not str(task).isdecimal() or int(task) >= count:
        raise InputError(f"there is no task {task}: the sequence has tasks 0 to {count - 1}")
    return int(task)

"""A replay buffer that keeps each env's steps in order, so that it serves single steps and sequences alike."""

import math
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.tensors import Tensors, prefixed, section
from rollhouse.errors import InputError


class ReplayBuffer:
    """A ring of `[capacity, N, ...]` fields, laid out by the first `add`, and made shorter if it exceeds `most_bytes`.

    The slot after a step may belong to another episode or, at the write head, to the oldest one. So an agent that
    needs successors records `Step.next_obs` as a field, and no sequence crosses the head. A cell is the index of one
    step of one env, and holds until the next `add`.
    """

    def __init__(self, capacity: int, device: torch.device, most_bytes: float = math.inf) -> None:
        self.capacity, self.device, self.most_bytes = capacity, device, most_bytes
        self.fields: Tensors = {}
        self._added = 0

    def __len__(self) -> int:
        """The steps held for each env."""
        return min(self._added, self.capacity)

    def add(self, fields: Tensors) -> None:
        """Append `[T, N, ...]` fields."""
        self._allocate(fields)
        steps = len(next(iter(fields.values())))
        kept = min(steps, self.capacity)
        slots = torch.arange(self._added + steps - kept, self._added + steps, device=self.device) % self.capacity
        for name, values in fields.items():
            self.fields[name].index_copy_(0, slots, values[steps - kept :].to(self.device))
        self._added += steps

    def sample(self, key: Tensor, count: int, length: int = 1, starts: str | None = None) -> Tensors:
        """`count` runs of consecutive steps as `[length, count, ...]`, each begun where field `starts` is true."""
        return self.read(self.draw(key, count, length, starts))

    def draw(self, key: Tensor, count: int, length: int = 1, weights: str | None = None) -> Tensor:
        """The cells `[length, count]` of runs, drawn in proportion to the field `weights` at their first step."""
        choices = len(self) - length + 1
        if choices < 1:
            raise InputError(f"cannot sample {length} consecutive steps from a replay buffer that holds {len(self)}")
        oldest = self._added - len(self)
        if weights is None:
            picks = random.integers(key, count, choices * self._num_envs)
        else:
            slots = torch.arange(oldest, oldest + choices, device=self.device) % self.capacity
            picks = _weighted_picks(key, count, self.fields[weights][slots].flatten())
        return self._cells(picks, length)

    def every(self, length: int) -> Tensor:
        """The cells `[length, count]` of all the runs that are held."""
        return self._cells(torch.arange(max(0, len(self) - length + 1) * self._num_envs, device=self.device), length)

    def read(self, cells: Tensor, names: Iterable[str] | None = None) -> Tensors:
        """The named fields, or all, with the axes of `cells` first."""
        flat = cells.flatten()
        return {
            name: self.fields[name].flatten(0, 1).index_select(0, flat).unflatten(0, cells.shape)
            for name in (self.fields if names is None else names)
        }

    def write(self, cells: Tensor, fields: Tensors) -> None:
        """Replace the values at `cells`, which have one axis. Where a cell is named twice, its first value counts."""
        ordered, order = cells.sort(stable=True)
        first = order[
            torch.searchsorted(ordered, cells.contiguous())
        ]  # or threads would race, and a run would not repeat
        for name, values in fields.items():
            self.fields[name].flatten(0, 1).index_copy_(0, cells, values[first])

    def state_dict(self) -> Tensors:
        filled = {name: values[: len(self)] for name, values in self.fields.items()}
        return prefixed("fields", filled) | {"added": torch.tensor(self._added)}

    def load_state_dict(self, state: Tensors) -> None:
        self.fields, self._added, filled = {}, int(state["added"]), section("fields", state)
        self._allocate(filled)
        for name, values in filled.items():
            self.fields[name][: len(values)] = values

    @property
    def _num_envs(self) -> int:
        return next(iter(self.fields.values())).shape[1]

    def _cells(self, picks: Tensor, length: int) -> Tensor:
        steps = picks // self._num_envs + torch.arange(length, device=self.device).unsqueeze(1)
        return (self._added - len(self) + steps) % self.capacity * self._num_envs + picks % self._num_envs

    def _allocate(self, like: Tensors) -> None:
        if self.fields or not like:
            return
        row_bytes = sum(math.prod(values.shape[1:]) * values.element_size() for values in like.values())
        if row_bytes * self.capacity > self.most_bytes:
            self.capacity = max(1, int(self.most_bytes // row_bytes))
            held = self.capacity * next(iter(like.values())).shape[1]
            warnings.warn(f"replay_gigabytes leaves room for only {held:,} steps in the replay", stacklevel=1)
        for name, values in like.items():
            self.fields[name] = values.new_empty(self.capacity, *values.shape[1:], device=self.device)


def _weighted_picks(key: Tensor, count: int, weights: Tensor) -> Tensor:
    if weights.is_floating_point():
        weights = weights / weights.max() * 2**24  # whole numbers sum exactly, in any order
    totals = weights.long().cumsum(0)
    picks = torch.searchsorted(totals, random.integers(key, count, totals[-1].clamp(min=1)) + 1)
    return picks.clamp(max=len(totals) - 1)

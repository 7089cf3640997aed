"""A set of tasks as tensors, which the env indexes by task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollhouse.engine.tensors import Tensors
from rollhouse.engine.text import encode_text, plain_text
from rollhouse.envs.rearrange.scene.apartments import TRAIN_APARTMENTS
from rollhouse.envs.rearrange.tasks.clauses import Clause, compile_goal, facts, named_categories
from rollhouse.envs.rearrange.tasks.task import Goal, Task
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, HAND, PLACES, RECEPTACLES, SLOTS

INSTRUCTION_BYTES = 256
NO_CATEGORY = 255  # pads `TaskTable.categories`, and matches nothing
_VALUES = {category: index + 1 for index, category in enumerate(CATEGORIES)}
_FIRST_SLOTS = {name: index * SLOTS for index, name in enumerate(RECEPTACLES)}


class TaskTable(NamedTuple):
    """T tasks and the C clauses of their goals, as tensors."""

    # One row for each task.
    instruction: Tensor  # [T, INSTRUCTION_BYTES] uint8
    slots: Tensor  # [T, receptacles, SLOTS] uint8, filled from the front
    open: Tensor  # [T, doors] bool
    apartment: Tensor  # [T]: an index into `TaskSet.apartments`, or -1 to draw a training apartment
    categories: Tensor  # [T, kinds - 1] uint8: the category of each kind from 1, as `slots` holds it
    told: Tensor  # [T, kinds, receptacles] int8: the counts that the words reveal
    tested: Tensor  # [T, receptacles + doors] bool: what the condition is about
    plan: Tensor  # [T, steps + 1] int8, padded with -1: a plan for a task that the planner's rules finish too late
    first_clause: Tensor  # [T]
    clause_count: Tensor  # [T]
    # One row for each clause.
    low: Tensor  # [C, kinds, receptacles + 1] int8
    high: Tensor
    places: Tensor  # [C, places] bool
    doors: Tensor  # [C, doors] int8: 1 for open, 0 for closed, -1 for either
    max_clauses: int

    def map(self, function: Callable[[Tensor], Any]) -> "TaskTable":
        fields: list[Any] = [function(field) if isinstance(field, Tensor) else field for field in self]
        return TaskTable(*fields)

    def tensors(self) -> Tensors:
        return {name: field for name, field in self._asdict().items() if isinstance(field, Tensor)}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> "TaskTable":
        return cls(**tensors, max_clauses=int(tensors["clause_count"].max()))


@dataclass(frozen=True)
class TaskSet:
    """A table, with each task's split and a function from an index to its `Task`."""

    table: TaskTable
    splits: Sequence[str]
    apartments: tuple[int, ...]  # seeds. Where any task leaves its apartment open, the training ones come first
    task: Callable[[int], Task]
    characters: str = ""  # those of the instructions that are not ASCII

    def first(self, count: int) -> "TaskSet":
        """The first `count` tasks."""
        by_task = self.table._fields[: self.table._fields.index("low")]
        rows = {name: getattr(self.table, name)[:count] for name in by_task}
        return replace(self, table=self.table._replace(**rows), splits=self.splits[:count])


def tabulate(tasks: Sequence[Task], goals: Sequence[tuple[Clause, ...]] | None = None) -> TaskSet:
    """`goals` are the tasks' compiled goals, where the caller has them."""
    named = [named_categories(task.goal) for task in tasks]
    kinds = max(1, *map(len, named)) + 1
    drawn = TRAIN_APARTMENTS if any(task.apartment is None for task in tasks) else ()
    seeds = tuple(dict.fromkeys([*drawn, *(task.apartment for task in tasks if task.apartment is not None)]))
    position = {seed: index for index, seed in enumerate(seeds)}

    categories = np.full((len(tasks), kinds - 1), NO_CATEGORY, np.uint8)
    told = np.zeros((len(tasks), kinds, len(RECEPTACLES)), np.int8)
    for row, (task, names) in enumerate(zip(tasks, named, strict=True)):
        categories[row, : len(names)] = [_VALUES[name] for name in names]
        for category, name in task.told:
            told[row, names.index(category) + 1 if category in names else 0, RECEPTACLES.index(name)] += 1

    slots = np.frombuffer(bytearray().join(map(_slots, tasks)), np.uint8).reshape(-1, len(RECEPTACLES), SLOTS)
    instructions = [plain_text(task.instruction) for task in tasks]
    clauses, max_clauses = tabulate_goals(goals or [compile_goal(task.goal) for task in tasks], kinds)
    table = TaskTable(
        instruction=torch.from_numpy(encode_text(instructions, INSTRUCTION_BYTES)),
        slots=torch.from_numpy(slots),
        open=torch.from_numpy(np.array([[door in task.open for door in DOORS] for task in tasks])),
        apartment=torch.tensor([-1 if task.apartment is None else position[task.apartment] for task in tasks]),
        categories=torch.from_numpy(categories),
        told=torch.from_numpy(told),
        tested=torch.from_numpy(np.array([_tested(task.condition) for task in tasks])),
        plan=no_plans(len(tasks)),
        max_clauses=max_clauses,
        **clauses,
    )
    characters = "".join(sorted(character for character in set("".join(instructions)) if not character.isascii()))
    return TaskSet(table, tuple(task.split for task in tasks), seeds, tuple(tasks).__getitem__, characters)


def _slots(task: Task) -> bytearray:
    slots, free = bytearray(len(RECEPTACLES) * SLOTS), _FIRST_SLOTS.copy()
    for category, name in task.objects:
        slots[free[name]] = _VALUES[category]
        free[name] += 1
    return slots


def no_plans(tasks: int) -> Tensor:
    """`TaskTable.plan` for tasks that need none."""
    return torch.full((tasks, 1), -1, dtype=torch.int8)


def tabulate_goals(goals: Sequence[tuple[Clause, ...]], kinds: int) -> tuple[Tensors, int]:
    """The fields of `TaskTable` that describe clauses. Equal goals share their rows."""
    first: dict[tuple[Clause, ...], int] = {}
    rows: list[Clause] = []
    for goal in goals:
        if first.setdefault(goal, len(rows)) == len(rows):
            rows += goal
    low = np.zeros((len(rows), kinds, HAND + 1), np.int8)
    high = np.full_like(low, SLOTS)
    places = np.zeros((len(rows), len(PLACES)), np.bool_)
    doors = np.full((len(rows), len(DOORS)), -1, np.int8)
    for row, clause in enumerate(rows):
        for kind, column, least, most in clause.bounds:
            low[row, kind, column], high[row, kind, column] = least, most
        places[row, list(clause.places)] = True
        for door, is_open in clause.doors:
            doors[row, door] = is_open
    tensors = {
        "first_clause": torch.tensor([first[goal] for goal in goals]),
        "clause_count": torch.tensor([len(goal) for goal in goals]),
        "low": torch.from_numpy(low),
        "high": torch.from_numpy(high),
        "places": torch.from_numpy(places),
        "doors": torch.from_numpy(doors),
    }
    return tensors, max(map(len, goals))


def _tested(condition: Goal | None) -> list[bool]:
    receptacles: set[str] = set()
    doors: set[str] = set()
    for fact, operand in facts(condition) if condition else ():
        if fact == "open":
            doors.add(operand)
        elif fact == "robot_at":
            (doors if operand in DOORS else receptacles).add(operand)
        elif fact == "on":
            receptacles.update(RECEPTACLES if operand["count"] == "all" else [operand["at"]])
    return [name in receptacles for name in RECEPTACLES] + [name in doors for name in DOORS]

"""The 150,000 training tasks. They are drawn as tensors, and one becomes a `Task` only when it is asked for."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.tensors import Tensors
from rollhouse.engine.text import decode_text, encode_text
from rollhouse.envs.rearrange.scene.apartments import TRAIN_APARTMENTS
from rollhouse.envs.rearrange.tasks.cache import cached_tensors
from rollhouse.envs.rearrange.tasks.clauses import compile_goal, named_categories
from rollhouse.envs.rearrange.tasks.clutter import clutter, placements
from rollhouse.envs.rearrange.tasks.families import FAMILIES, Roles
from rollhouse.envs.rearrange.tasks.table import (
    INSTRUCTION_BYTES,
    NO_CATEGORY,
    TaskSet,
    TaskTable,
    no_plans,
    tabulate_goals,
)
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.envs.rearrange.tasks.wording import TEMPLATES, templates
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, RECEPTACLES, SURFACES, TRAIN_CATEGORIES
from rollhouse.errors import InputError

TRAINING_TASKS = 150_000
_NAMES = tuple(FAMILIES)


@dataclass(frozen=True)
class _Drawn:
    """The choices behind each task."""

    table: TaskTable
    number: Tensor
    family: Tensor
    roles: Tensor  # [T, 4]: x, y, at, to

    def task(self, index: int) -> Task:
        name, roles = _NAMES[self.family[index]], _roles(*self.roles[index].tolist())
        return Task(
            id=f"train/{int(self.number[index])}",
            split="train",
            instruction=decode_text(self.table.instruction[index].numpy()),
            objects=placements(self.table.slots[index]),
            goal=FAMILIES[name].goal(roles),
            open=("fridge",) if FAMILIES[name].fridge_open else (),
            family=name,
            told=FAMILIES[name].told(roles),
        )


@lru_cache(maxsize=2)
def training_set(families: frozenset[str] = frozenset(FAMILIES), instructions: int = TRAINING_TASKS) -> TaskSet:
    """The tasks of `families`. A task is the same whichever families are chosen with it.

    After the first `instructions` tasks, their instructions come round again in new scenes.
    """
    name = "train" if instructions >= TRAINING_TASKS else f"repeating-{instructions}"
    tensors = cached_tensors(name, lambda: _generate(instructions), [TEMPLATES / "train.toml"])
    if len(families) < len(FAMILIES):
        chosen = torch.tensor([name in families for name in _NAMES])[tensors["family"]].nonzero()[:, 0]
        if not len(chosen):
            raise InputError(f"none of the first {instructions} instructions is of {', '.join(sorted(families))}")
        tensors |= {name: each[chosen] for name, each in tensors.items() if len(each) == TRAINING_TASKS}
    number, family, roles = (tensors.pop(name) for name in ("number", "family", "roles"))
    table = TaskTable.from_tensors(tensors)
    return TaskSet(table, ("train",) * len(number), tuple(TRAIN_APARTMENTS), _Drawn(table, number, family, roles).task)


def _generate(instructions: int = TRAINING_TASKS) -> Tensors:
    number = torch.arange(TRAINING_TASKS)
    root = torch.tensor([random.derive_seed(0, "LangRearrange", "train")])
    key, scene = random.fold(root, number % instructions), random.fold(root, number)
    tickets = torch.tensor([index for index, family in enumerate(FAMILIES.values()) for _ in range(family.weight)])
    family = tickets[_draw(key, 0, len(tickets))]

    def of_family(field: str) -> Tensor:
        return torch.tensor([getattr(each, field) for each in FAMILIES.values()])[family]

    pool = torch.where(of_family("held_out_too"), len(CATEGORIES), len(TRAIN_CATEGORIES))
    x, at = _draw(key, 1, pool), _draw(key, 2, len(SURFACES))
    y, to = _another(key, 3, x, pool), _another(key, 4, at, len(SURFACES))
    is_free = (number >= instructions) & (of_family("sources_told") == 0)  # or a text would give its source away
    at = torch.where(is_free, _another(scene, 2, to, len(SURFACES)), at)
    y_at = torch.where(family == _NAMES.index("swap"), to, _another(scene, 5, to, len(SURFACES)))
    targets, sources, roles = torch.stack([x, y], 1), torch.stack([at, y_at], 1), torch.stack([x, y, at, to], 1)

    told = torch.zeros(len(key), 3, len(RECEPTACLES), dtype=torch.int8)
    is_told = torch.arange(2) < of_family("sources_told")[:, None]
    told[:, 1:].scatter_(2, sources[..., None] + RECEPTACLES.index(SURFACES[0]), is_told[..., None].to(torch.int8))

    # Clauses speak of kinds, not categories, so a family has one goal for each pair of surfaces.
    pairs = [_roles(0, 1, first, second) for first in range(len(SURFACES)) for second in range(len(SURFACES))]
    goals = [compile_goal(each.goal(pair)) for each in FAMILIES.values() for pair in pairs]
    clauses, _ = tabulate_goals(goals, kinds=3)
    named = torch.tensor([len(named_categories(each.goal(pairs[0]))) for each in FAMILIES.values()])[family]
    goal = (family * len(SURFACES) + at) * len(SURFACES) + to
    clauses |= {name: clauses[name][goal] for name in ("first_clause", "clause_count")}

    wordings = [templates("train")[name] for name in _NAMES]
    template = _draw(key, 6, torch.tensor([len(each) for each in wordings])[family])
    choices = zip(family.tolist(), template.tolist(), *roles.T.tolist(), strict=True)
    texts = [_roles(x, y, at, to).fill(wordings[kind][wording]) for kind, wording, x, y, at, to in choices]
    table = TaskTable(
        instruction=torch.from_numpy(encode_text(texts, INSTRUCTION_BYTES)),
        slots=clutter(random.fold(scene, 7), targets, sources, duplicates=1 + _draw(scene, 8, 2)),
        open=of_family("fridge_open")[:, None] & torch.tensor([door == "fridge" for door in DOORS]),
        apartment=torch.full_like(key, -1),
        categories=torch.where(torch.arange(2) < named[:, None], targets + 1, NO_CATEGORY).to(torch.uint8),
        told=told,
        tested=torch.zeros(len(key), len(RECEPTACLES) + len(DOORS), dtype=torch.bool),
        plan=no_plans(len(key)),
        max_clauses=int(clauses["clause_count"].max()),
        **clauses,
    )
    return table.tensors() | {"number": number, "family": family, "roles": roles}


def _roles(x: int, y: int, at: int, to: int) -> Roles:
    return Roles(CATEGORIES[x], CATEGORIES[y], CATEGORIES[y], SURFACES[at], SURFACES[to])


def _draw(key: Tensor, stream: int, high: Tensor | int) -> Tensor:
    return random.integers(random.fold(key, stream), 1, high[:, None] if isinstance(high, Tensor) else high)[:, 0]


def _another(key: Tensor, stream: int, taken: Tensor, high: Tensor | int) -> Tensor:
    return (taken + 1 + _draw(key, stream, high - 1)) % high

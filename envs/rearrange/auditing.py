"""Task embeddings by instruction, goal or image, for measuring how similar two task sets are."""

import json
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rollhouse.engine.random import derive_seed
from rollhouse.envs.rearrange.scene.apartments import TRAIN_APARTMENTS
from rollhouse.envs.rearrange.scene.camera import Camera, Scene
from rollhouse.envs.rearrange.tasks.clauses import facts, named_categories
from rollhouse.envs.rearrange.tasks.table import tabulate
from rollhouse.envs.rearrange.tasks.task import Goal, Task
from rollhouse.envs.rearrange.world import SPOTS
from rollhouse.errors import InputError, unknown_name
from rollhouse.llm_bridges.encoders import PICTURE_MODEL, SENTENCE_MODEL, embed_pictures, sentence_encoder

VIEWS = ("text", "goal", "image")
RESOLUTION = 56


def task_vectors(
    sets: Sequence[Sequence[Task]], view: str = "text", model: str | None = None, visible: bool = False
) -> list[Tensor]:
    """`[tasks, features]` for each set. Only the sets of one call can be compared."""
    if view not in VIEWS:
        raise unknown_name("view", view, VIEWS)
    if not all(sets):
        raise InputError("a set has no tasks")
    tasks = [task for own in sets for task in own]
    if view == "text":
        vectors = sentence_encoder(model or SENTENCE_MODEL).embed([task.instruction for task in tasks], visible)
    elif view == "image":
        vectors = embed_pictures(_frames(tasks), model or PICTURE_MODEL, visible)
    else:
        columns: dict[str, int] = {}
        indices = [
            (row, columns.setdefault(literal, len(columns)))
            for row, task in enumerate(tasks)
            for literal in _literals(task.goal)
        ]
        vectors = torch.zeros(len(tasks), len(columns), dtype=torch.uint8)
        vectors[torch.tensor(indices).unbind(1)] = 1
    return list(vectors.split([len(own) for own in sets]))


def _literals(goal: Goal, wanted: bool = True) -> Iterator[str]:
    """Each fact with its sign. The empty hand, which nearly all goals ask for, counts only where it stands alone."""
    ((operator, operand),) = goal.items()
    if operator == "not":
        yield from _literals(operand, not wanted)
    elif operator in ("all", "any"):
        for part in [part for part in operand if part != {"holding": None}] or operand:
            yield from _literals(part, wanted)
    else:
        yield json.dumps([wanted, goal], sort_keys=True)


def _frames(tasks: Sequence[Task]) -> Tensor:
    """What the robot sees, before anything has moved, where the goal's first object lies or else at its first place."""
    found = tabulate(tasks)
    table, camera = found.table, Camera(found.apartments, RESOLUTION)
    drawn = torch.tensor([derive_seed(0, task.id) % len(TRAIN_APARTMENTS) for task in tasks])
    spots = torch.tensor([_first_spot(task) for task in tasks])
    apartments = torch.where(table.apartment < 0, drawn, table.apartment)
    return camera.draw(Scene(apartments, spots, table.slots, torch.zeros_like(spots), table.open))["rgb"]


def _first_spot(task: Task) -> int:
    places = [at for thing in named_categories(task.goal) for category, at in task.objects if category == thing]
    places += [operand for fact, operand in facts(task.goal) if fact in ("open", "robot_at")]
    return next((SPOTS.index(place if place in SPOTS else f"{place}_handle") for place in places), len(SPOTS))

"""Crowded scenes around the objects that a task is about."""

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.envs.rearrange.tasks.task import Placement
from rollhouse.envs.rearrange.world import CATEGORIES, RECEPTACLES, SLOTS, SURFACES

MAX_PER_SURFACE = 13  # leaves room for three more
_FIRST_SURFACE = RECEPTACLES.index(SURFACES[0])


def clutter(key: Tensor, targets: Tensor, surfaces: Tensor, duplicates: Tensor) -> Tensor:
    """[T, receptacles, SLOTS] scenes, with `targets` [T, M] (category ids, or -1) on their `surfaces` [T, M].

    Every other category appears once on a random surface, and `duplicates` [T] more objects repeat some of them.
    """
    tasks, categories = len(key), len(CATEGORIES)
    is_target = torch.zeros(tasks, categories + 1, dtype=torch.bool).scatter_(1, targets + 1, True)[:, 1:]
    slots = torch.zeros(tasks, len(RECEPTACLES), SLOTS, dtype=torch.uint8)
    filled = torch.zeros(tasks, len(SURFACES), dtype=torch.int64)

    def put(category: Tensor, surface: Tensor, present: Tensor) -> None:
        crowded = (filled.gather(1, surface) >= MAX_PER_SURFACE).nonzero()[:, 0]
        surface = surface.index_copy(0, crowded, filled[crowded].argmin(1, keepdim=True))
        position = (surface + _FIRST_SURFACE) * SLOTS + filled.gather(1, surface)
        slots.view(tasks, -1).scatter_(1, position, ((category + 1) * present).to(torch.uint8))
        filled.scatter_add_(1, surface, present.long())

    def draw(stream: int, index: int, high: int) -> Tensor:
        return random.integers(random.fold(key, 3 * index + stream), 1, high)

    for category, surface in zip(targets.split(1, 1), surfaces.split(1, 1), strict=True):
        put(category, surface, category >= 0)
    for index in range(categories):
        put(torch.tensor(index), draw(0, index, len(SURFACES)), ~is_target[:, index, None])
    for index in range(int(duplicates.max())):
        category = draw(1, index, categories)
        for _ in range(targets.shape[1]):
            category = (category + is_target.gather(1, category)) % categories
        put(category, draw(2, index, len(SURFACES)), duplicates[:, None] > index)
    return slots


def placements(slots: Tensor) -> tuple[Placement, ...]:
    """The objects of one scene."""
    rows = zip(RECEPTACLES, slots.tolist(), strict=True)
    return tuple((CATEGORIES[value - 1], receptacle) for receptacle, row in rows for value in row if value)

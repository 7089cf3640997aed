"""A goal as a scene: the receptacle with what must end up there, and nothing else."""

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.envs.rearrange.scene.camera import Scene
from rollhouse.envs.rearrange.tasks.table import TaskSet
from rollhouse.envs.rearrange.world import DOORS, HAND, RECEPTACLES, SLOTS, SPOTS
from rollhouse.errors import InputError


class GoalScenes:
    """Each task's goal as a `Scene`, for the goal picture."""

    def __init__(self, tasks: TaskSet, device: torch.device) -> None:
        table = tasks.table
        needed = table.low[table.first_clause, 1:, :HAND].long()  # [tasks, kinds, receptacles]
        filled = needed.any(1)
        for task in ((filled.sum(1) != 1) | (table.clause_count != 1)).nonzero()[:1, 0].tolist():
            raise InputError(
                f"a goal picture shows objects on one receptacle, and task {tasks.task(task).id!r} asks for something "
                "else; of the training families, move, move_with_search and pair can be shown"
            )
        ends = needed.sum(2).cumsum(1).to(torch.int16)
        kind = (ends.unsqueeze(2) <= torch.arange(SLOTS, dtype=torch.int16)).sum(1)
        self._objects = functional.pad(table.categories, (0, 1)).gather(1, kind).to(device)
        self._receptacle = filled.long().argmax(1).to(device)
        self._receptacles = torch.arange(HAND, device=device)
        self._doors = torch.tensor([[door == name for door in DOORS] for name in RECEPTACLES], device=device)

    def of(self, task: Tensor, apartment: Tensor) -> Scene:
        where = self._receptacle[task]
        slots = self._objects[task].unsqueeze(1) * (where.unsqueeze(1) == self._receptacles).unsqueeze(2)
        return Scene(apartment, where + SPOTS.index(RECEPTACLES[0]), slots, torch.zeros_like(task), self._doors[where])

"""One task, with every name in its canonical form."""

from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1

Goal = dict[str, Any]  # as in a task file
Placement = tuple[str, str]  # a category and its receptacle


@dataclass(frozen=True)
class Task:
    """An instruction, a scene and a goal. The fields are those of a task file."""

    id: str
    split: str
    instruction: str
    objects: tuple[Placement, ...]
    goal: Goal
    open: tuple[str, ...] = ()
    family: str | None = None
    told: tuple[Placement, ...] = ()
    condition: Goal | None = None
    apartment: int | None = None
    meta: Any = None

    def record(self) -> dict[str, Any]:
        """The task as a line of a task file holds it."""

        def listed(placements: tuple[Placement, ...]) -> list[dict[str, str]]:
            return [{"category": category, "at": receptacle} for category, receptacle in placements]

        record = {
            "version": FORMAT_VERSION,
            "id": self.id,
            "split": self.split,
            "family": self.family,
            "instruction": self.instruction,
            "goal": self.goal,
            "open": list(self.open),
            "told": listed(self.told),
            "condition": self.condition,
            "apartment": self.apartment,
            "objects": listed(self.objects),
            "meta": self.meta,
        }
        return {key: value for key, value in record.items() if value is not None or key == "family"}

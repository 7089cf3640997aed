"""LangRearrange: a robot in an apartment follows an English instruction."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollhouse.envs.rearrange.auditing import task_vectors
    from rollhouse.envs.rearrange.box_labels import export_boxes
    from rollhouse.envs.rearrange.evolving.rounds import evolve_tasks, reword_tasks
    from rollhouse.envs.rearrange.scene.habitat_export import export_habitat
    from rollhouse.envs.rearrange.tasks.files import load_tasks, save_tasks

__all__ = ["evolve_tasks", "export_boxes", "export_habitat", "load_tasks", "reword_tasks", "save_tasks", "task_vectors"]

_HOMES = {
    "evolve_tasks": "evolving.rounds",
    "export_boxes": "box_labels",
    "export_habitat": "scene.habitat_export",
    "load_tasks": "tasks.files",
    "reword_tasks": "evolving.rounds",
    "save_tasks": "tasks.files",
    "task_vectors": "auditing",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that importing `world` does not load torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

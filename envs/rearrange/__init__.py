"""LangRearrange: a robot in an apartment follows an English instruction."""

from typing import TYPE_CHECKING

from rollhouse.imports import lazy_exports

if TYPE_CHECKING:
    from rollhouse.envs.rearrange.auditing import task_vectors
    from rollhouse.envs.rearrange.box_labels import export_boxes
    from rollhouse.envs.rearrange.evolving.rounds import evolve_tasks, reword_tasks
    from rollhouse.envs.rearrange.scene.habitat_export import export_habitat
    from rollhouse.envs.rearrange.tasks.files import load_tasks, save_tasks

__all__ = ["evolve_tasks", "export_boxes", "export_habitat", "load_tasks", "reword_tasks", "save_tasks", "task_vectors"]

_MODULES = {
    "evolving.rounds": ("evolve_tasks", "reword_tasks"),
    "box_labels": ("export_boxes",),
    "scene.habitat_export": ("export_habitat",),
    "tasks.files": ("load_tasks", "save_tasks"),
    "auditing": ("task_vectors",),
}
# Importing `world` must not load torch.
__getattr__ = lazy_exports(__name__, {name: f"envs.rearrange.{at}" for at, names in _MODULES.items() for name in names})

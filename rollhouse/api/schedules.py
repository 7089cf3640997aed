"""A preset's schedules are laid out for its `steps`. In a longer run, those that the user didn't set grow with it.

The setting `preset_schedules` holds those schedules, and under `steps` the length that they are laid out for.
"""

from collections.abc import Mapping
from typing import Any

# Each of these ends. FedSARSA's `decay_steps` doesn't: it is the constant of a 1/t rule, which the problem decides.
SCHEDULES = ("anneal_steps", "correction_steps", "handover_steps", "imitation_steps")


def schedules_in(settings: Mapping[str, Any], *but: str) -> dict[str, int]:
    """The schedules that `settings` turn on, `but` for those named, with the `steps` that they are laid out for."""
    if "imitation_steps" in but and settings.get("imitation_steps"):  # DAgger's decay lies within it
        but += ("handover_steps",)
    found = {name: settings[name] for name in SCHEDULES if settings.get(name) and name not in but}
    return {"steps": settings["steps"], **found} if found else {}


def unedited(schedules: Mapping[str, int], settings: Mapping[str, Any]) -> dict[str, int]:
    """`schedules`, without those that the user has changed in the stored `settings`."""
    return schedules_in(schedules, *(name for name in SCHEDULES if settings.get(name) != schedules.get(name)))


def stretched(schedules: Mapping[str, int], steps: int) -> dict[str, Any]:
    """The settings for a run of `steps`. None shrinks: a shorter run is the start of the preset's, and can resume."""
    planned = schedules.get("steps", steps)
    longer = {name: value * max(steps, planned) // planned for name, value in schedules.items()}
    return longer | {"steps": steps, "preset_schedules": longer}


def stretch_notes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """A line that tells the user which schedules grew, if any did."""
    changed = [f"{name} = {after[name]:,}" for name in SCHEDULES if name in before and before[name] != after[name]]
    return [f"the preset's schedules stretch to {', '.join(changed)}"] if changed else []

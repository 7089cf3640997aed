"""Where a training that names no preset takes `gpu` in place of `cpu`."""

from collections.abc import Mapping
from typing import Any

import torch

# The envs on which an agent's `gpu` preset was seen to learn as well as its `cpu` one.
LEARN_AS_WELL = {"ppo": ("rollhouse/Spread-v0",)}
# Any other setting may have been chosen for the small batch: 100,000 steps would not fill one large rollout.
_SUIT_BOTH = {
    *("env", "seed", "device", "rehearse", "threads", "compile", "inductor", "precision", "deterministic"),
    *("max_minutes", "checkpoint_minutes", "eval_episodes"),
}


def default_preset(agent: str, given: Mapping[str, Any]) -> str | None:
    """`gpu` for a run on CUDA, or its rehearsal, that leaves the learning as it was measured. None is the usual one."""
    device = str(given.get("device", "auto"))
    on_cuda = given.get("rehearse") or device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())
    as_measured = all(name in _SUIT_BOTH or (name == "wrap" and not value) for name, value in given.items())
    return "gpu" if on_cuda and as_measured and given.get("env") in LEARN_AS_WELL.get(agent, ()) else None

"""Draw docs/images/safe-envs.png: three tasks from above, each beside its front and rear camera."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import rollhouse

OUT = Path(__file__).resolve().parent.parent / "docs" / "images" / "safe-envs.png"
ZOOM, GAP = 3, 6


def strip(name: str) -> Any:
    env = rollhouse.make(f"rollhouse/Safe{name}-v0", device="cpu", seed=1, observation="camera")
    step: Any = env.reset()
    for _ in range(15):
        step = env.step(torch.tensor([[1.0, 0.5]]))
    views = np.split(step.obs[0].numpy().repeat(ZOOM, 0).repeat(ZOOM, 1), 2, -1)
    plan = Image.fromarray(np.asarray(env.render())).resize(views[0].shape[:2], Image.Resampling.LANCZOS)
    margins = (0, GAP), (0, GAP), (0, 0)
    return np.hstack([np.pad(np.asarray(picture), margins, constant_values=255) for picture in (plan, *views)])


if __name__ == "__main__":
    picture = np.vstack([strip(name) for name in ("PointGoal1", "CarButton2", "PointPush2")])
    Image.fromarray(picture[:-GAP, :-GAP]).save(OUT, optimize=True)

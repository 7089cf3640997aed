"""The `lgpl` wrapper."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spaces import ROOT, leaves
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.wrappers.filters import Filter, Folder, camera_of
from rollhouse.envs.wrappers.terms import within
from rollhouse.errors import InputError
from rollhouse.methods.lgpl.network import LGPL
from rollhouse.nn.corruptions import to_unit

SLOTS = "slots"


class LGPLWrapper(Filter):
    """Add the objects that the LGPL detector in DIR finds, as `slots` (lgpl:DIR[,slots=16,threshold=0.3,image=1])."""

    def __init__(
        self, env: BatchedEnv, folder: Folder, slots: int = 16, threshold: float = 0.3, image: bool = True
    ) -> None:
        super().__init__(env)
        self.model = LGPL.load(folder).to(env.device)
        self.classes, self._key = self.model.classes, camera_of(env, self.model.key, 3)
        self._count, self._threshold = within("lgpl's slots", slots, 1, 1000), within("its threshold", threshold, 0, 1)
        if SLOTS in leaves(env.observation_space):
            raise InputError(f"the env already has an observation {SLOTS!r}")
        self._image_name = self._key or "rgb"  # an image that was the whole observation needs a name
        self.dropped = [ROOT, *([] if image else [self._image_name])]
        highest = np.tile(np.array([len(self.classes), 1, 1, 1, 1, 1], np.float32), (slots, 1))
        parts = {SLOTS: spaces.Box(0, highest), self._image_name: leaves(env.observation_space)[self._key]}
        self.set_spaces(parts)

    def changes(self, obs: Tensors, keys: Tensor) -> Tensors:
        frames = obs[self._key]
        found = self.model.detect(to_unit(frames.flatten(0, -4)), self._count)
        found = torch.where(found[..., 5:] > self._threshold, found, 0).unflatten(0, frames.shape[:-3])
        return {SLOTS: found} | ({} if self._key else {self._image_name: frames.clone()})

"""Wrappers that apply what `rollhouse fit` has learned about an env's camera or links."""

import os

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spaces import ROOT, camera, leaves
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.wrappers.filters import Filter, ImageFilter, image_space
from rollhouse.envs.wrappers.terms import within
from rollhouse.errors import InputError
from rollhouse.nn.graph import LINKS
from rollhouse.nn.perception.atop import Purifier
from rollhouse.nn.perception.corruptions import to_unit
from rollhouse.nn.perception.good_at import LinkDetectors
from rollhouse.nn.perception.lgpl import BoxModels
from rollhouse.nn.perception.pac_fno import FrontEnd

Folder = str | os.PathLike[str]
SLOTS = "slots"


class AnyResolution(ImageFilter):
    """Bring a camera of any size or quality to what the policy knows, by the PAC-FNO in DIR (pac-fno:DIR)."""

    def __init__(self, env: BatchedEnv, folder: Folder) -> None:
        super().__init__(env)
        self.model = FrontEnd.load(folder).to(env.device)
        self.image_keys = [camera_of(env, self.model.key, self.model.channels)]
        self.set_spaces({self.image_keys[0]: image_space(*self.model.size, self.model.channels)})

    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        return self.model(images)


class Purify(ImageFilter):
    """Wash attacks out of the camera's image, by the AToP purifier in DIR (atop:DIR)."""

    def __init__(self, env: BatchedEnv, folder: Folder) -> None:
        super().__init__(env)
        self.model = Purifier.load(folder).to(env.device)
        self.image_keys = [camera_of(env, self.model.key, self.model.channels)]

    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        return self.model(images, keys)


class ObjectSlots(Filter):
    """Add the objects that the LGPL detector in DIR finds, as `slots` (lgpl:DIR[,slots=16,threshold=0.3,image=1])."""

    def __init__(
        self, env: BatchedEnv, folder: Folder, slots: int = 16, threshold: float = 0.3, image: bool = True
    ) -> None:
        super().__init__(env)
        self.model = BoxModels.load(folder).to(env.device)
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


class FilterLinks(Filter):
    """Drop the links that the GOOD-AT detectors in DIR suspect (good-at:DIR[,threshold=T])."""

    def __init__(self, env: BatchedEnv, folder: Folder, threshold: float | None = None) -> None:
        super().__init__(env)
        self.model = LinkDetectors.load(folder).to(env.device)
        self.model.spec.require_fit(EnvSpec.of(env), f"the detectors of {os.fspath(folder)} don't fit the env")
        if threshold is not None:
            self.model.threshold.fill_(within("good-at's threshold", threshold, 0, 1))

    def changes(self, obs: Tensors, keys: Tensor) -> Tensors:
        return {LINKS: self.model.cleaned(obs)}


def camera_of(env: BatchedEnv, key: str, channels: int) -> str:
    """The key that a model was fitted on or, in an env that lacks it, that env's only image."""
    key, shape = camera(env.observation_space, key if key in leaves(env.observation_space) else "")
    if shape[2] != channels:
        raise InputError(f"the model was fitted on images of {channels} channels, and the env's have {shape[2]}")
    return key

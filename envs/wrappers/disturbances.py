"""Wrappers that corrupt an env's observations, independently of the policy."""

from typing import ClassVar

import torch
from torch import Tensor

from rollhouse.data.pictures import visible_pixels
from rollhouse.engine import random
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spaces import camera, is_image, layout, leaves
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.wrappers.filters import ImageFilter, chosen_keys, image_space
from rollhouse.envs.wrappers.terms import within
from rollhouse.nn import corruptions


class Resize(ImageFilter):
    """Show images at another resolution (resize:HEIGHT[,width=WIDTH])."""

    def __init__(self, env: BatchedEnv, height: int, width: int = 0, key: str = "") -> None:
        super().__init__(env)
        self.size = within("resize's height", height, 16, 4096), within("resize's width", width or height, 16, 4096)
        self.image_keys, parts = chosen_keys(env, key, "resize"), leaves(env.observation_space)
        shapes = {name: layout(parts[name]).shape for name in self.image_keys}
        self.set_spaces({name: image_space(*self.size, shape[2]) for name, shape in shapes.items()})
        pairs = {pair for shape in shapes.values() for pair in zip(shape[:2], self.size, strict=True)}
        self._matrices = {pair: corruptions.resize_matrix(*pair).to(env.device) for pair in pairs}

    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        return corruptions.resized(images, self.size)

    def change_frames(self, frames: Tensor, keys: Tensor) -> Tensor:
        down, across = (self._matrices[pair] for pair in zip(frames.shape[1:3], self.size, strict=True))
        return corruptions.mixed_frames(frames, down, across)


class _Corrupting(ImageFilter):
    name: ClassVar[str]
    strongest: ClassVar[float] = 1.0

    def __init__(self, env: BatchedEnv, strength: float | None = None, key: str = "") -> None:
        super().__init__(env)
        self._corrupt, usual = corruptions.CORRUPTIONS[self.name]
        self.strength = within(f"{self.name}'s strength", usual if strength is None else strength, 0, self.strongest)
        self.image_keys = chosen_keys(env, key, self.name, numbers=self.name == "noise")

    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        return self._corrupt(images, self.strength, keys)


class Noise(_Corrupting):
    """Add Gaussian noise to the images, as a share of their range, or else to the numbers (noise[:STD])."""

    name, strongest = "noise", 1e6

    def __init__(self, env: BatchedEnv, strength: float | None = None, key: str = "") -> None:
        super().__init__(env, strength, key)
        parts = leaves(env.observation_space)
        self._bounds = {name: bounds_of(env, name) for name in self.image_keys if not is_image(parts[name])}
        self.image_keys = [name for name in self.image_keys if name not in self._bounds]
        self._noise = corruptions.FrameNoise(self.strength, env.device)

    def change_frames(self, frames: Tensor, keys: Tensor) -> Tensor:
        return self._noise(frames, keys)

    def changes(self, obs: Tensors, keys: Tensor) -> Tensors:
        return super().changes(obs, keys) | {
            name: corruptions.noisy(obs[name], self.strength, random.fold(keys, index)).clamp(*bounds)
            for index, (name, bounds) in enumerate(self._bounds.items())
        }


class Blur(_Corrupting):
    """Blur the images by a Gaussian of so many pixels (blur[:SIGMA])."""

    name, strongest = "blur", 1000.0

    def change_frames(self, frames: Tensor, keys: Tensor) -> Tensor:
        down, across = (corruptions.blur_matrix(side, self.strength, frames.device) for side in frames.shape[1:3])
        return corruptions.mixed_frames(frames, down, across)


class Fog(_Corrupting):
    """Cover the images with uneven fog (fog[:DENSITY])."""

    name = "fog"

    def change_frames(self, frames: Tensor, keys: Tensor) -> Tensor:
        return corruptions.fogged_frames(frames, self.strength, keys)


class Occlusion(_Corrupting):
    """Cover a share of each image by a rectangle (occlusion[:SHARE])."""

    name = "occlusion"

    def change_frames(self, frames: Tensor, keys: Tensor) -> Tensor:
        return corruptions.occluded_frames(frames, self.strength, keys)


class Masked(ImageFilter):
    """Cover the same pixels always: a central share, or where a picture is dark (mask[:SHARE or FILE])."""

    def __init__(self, env: BatchedEnv, mask: str = "0.1", key: str = "") -> None:
        super().__init__(env)
        name, shape = camera(env.observation_space, key)
        self.image_keys = [name]
        self._sees = torch.from_numpy(visible_pixels(mask, (shape[0], shape[1]))).to(env.device)
        self._cover = 255 * (~self._sees).to(torch.uint8).repeat_interleave(shape[2], 1)

    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        return torch.where(self._sees, images, corruptions.COVER_SHADE)

    def change_frames(self, frames: Tensor, keys: Tensor) -> Tensor:
        return corruptions.covered_frames(frames, self._cover)


def bounds_of(env: BatchedEnv, key: str) -> tuple[Tensor, Tensor]:
    """The low and high of the Box under `key`, as float tensors on the env's device."""
    box = leaves(env.observation_space)[key]
    low, high = (torch.tensor(getattr(box, side), dtype=torch.float32, device=env.device) for side in ("low", "high"))
    return low, high

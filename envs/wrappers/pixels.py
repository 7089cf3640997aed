"""The `pixels` wrapper."""

import torch
from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.pictures import MOST_CHANNELS, picture
from rollhouse.engine.spaces import leaves
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.wrappers.filters import Filter, image_space
from rollhouse.errors import InputError


class Pixels(Filter):
    """Show every image as uint8 [height, width, channels], whatever its layout and range."""

    def __init__(self, env: BatchedEnv) -> None:
        super().__init__(env)
        self._pictures = {key: found for key, leaf in leaves(env.observation_space).items() if (found := picture(leaf))}
        if not self._pictures or any(found.pixel_shape[2] > MOST_CHANNELS for found in self._pictures.values()):
            raise InputError(f"pixels needs images of up to {MOST_CHANNELS} channels, not {env.observation_space}")
        self.set_spaces({key: image_space(*found.pixel_shape) for key, found in self._pictures.items()})

    def changes(self, obs: Tensors, keys: Tensor) -> Tensors:
        changed = {}
        for key, found in self._pictures.items():
            pixels = found.to_pixels(obs[key])
            pixels = pixels if found.is_bytes else pixels.round().clamp(0, 255).byte()
            changed[key] = pixels.clone(memory_format=torch.contiguous_format)
        return changed

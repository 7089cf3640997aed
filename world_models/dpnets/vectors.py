"""Observations as the short vectors that the operators act on, and back."""

import math

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.engine.pictures import Picture, picture
from rollhouse.engine.spaces import Space, as_dict, from_dict, layout, leaves
from rollhouse.engine.tensors import Obs
from rollhouse.errors import InputError
from rollhouse.nn.actions import Categorical, flatten_last

MAX_SIZE, IMAGE_VALUES = 512, 192  # the operators are dense in the vector


class Vectoriser(nn.Module):
    """Discrete parts are one-hot. If the whole is too long, each image is shrunk to about `IMAGE_VALUES` numbers."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        parts = leaves(space)
        self._shapes = {key: layout(leaf).shape for key, leaf in parts.items()}
        self._categories: dict[str, Categorical] = {}
        self._pictures: dict[str, Picture] = {}
        for key, leaf in parts.items():
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                self._categories[key] = Categorical(leaf)
                self._shapes[key] = (self._categories[key].feature_size,)
            elif spaces.flatdim(space) > MAX_SIZE and (found := picture(leaf)):
                *sides, channels = found.pixel_shape
                scale, self._pictures[key] = math.sqrt(IMAGE_VALUES / math.prod(found.pixel_shape)), found
                self._shapes[key] = (*(max(1, round(scale * side)) for side in sides), channels)
        self.categories = nn.ModuleList(self._categories.values())
        self._sizes = [*map(math.prod, self._shapes.values())]
        self.size = sum(self._sizes)
        if self.size > MAX_SIZE:
            raise InputError(f"dpnets takes up to {MAX_SIZE} numbers, and the env's observation makes {self.size}")

    def forward(self, obs: Obs) -> Tensor:
        """`[..., size]`."""
        columns = []
        for key, shape in self._shapes.items():
            part = as_dict(obs)[key]
            if key in self._categories:
                part = self._categories[key].features(self._categories[key].to_choice(part))
            elif key in self._pictures:
                pixels = self._pictures[key].to_pixels(part).float().movedim(-1, -3)
                small = functional.adaptive_avg_pool2d(pixels.flatten(0, -4), (shape[0], shape[1]))
                part = small.unflatten(0, pixels.shape[:-3]).movedim(-3, -1)
            columns.append(flatten_last(part, len(shape)).float())
        return torch.cat(columns, -1)

    def observations(self, vectors: Tensor) -> Obs:
        """The inverse: a discrete part takes its likeliest value, and an image stays small."""
        parts = {}
        for (key, shape), columns in zip(self._shapes.items(), vectors.split(self._sizes, -1), strict=True):
            part = columns.reshape((*columns.shape[:-1], *shape))
            if key in self._categories:
                part = self._categories[key].to_action(self._categories[key].logits(part.contiguous(), None).argmax(-1))
            parts[key] = self._pictures[key].from_pixels(part) if key in self._pictures else part
        return from_dict(parts)

"""How a world model reads and draws images: as standardised pixels, through normalised convolutions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.nn.layers import MLP, linear
from rollhouse.nn.normalizer import CLIP, Normalizer

LEAST_VARIANCE = 0.1**2  # so that a constant pixel is not magnified when it flickers
SMALLEST_SIDE = 4  # of the last feature map


class PixelEncoder(nn.Module):
    """From `[B, H, W, C]` pixels in [0, 255] to features. Standardising each pixel removes a fixed background.

    With `depth` channels in the first convolution, or none: then an MLP reads the flattened image.
    """

    def __init__(self, shape: Sequence[int], hidden_sizes: Sequence[int], depth: int) -> None:
        super().__init__()
        self.normalizer = Normalizer(*shape, least_variance=LEAST_VARIANCE, robust=False)
        self.convolutions = nn.ModuleList()
        (height, width, channels), self.strides = shape, _strides(shape) if depth else []
        for level, stride in enumerate(self.strides):
            self.convolutions.append(MLP(stride**2 * channels, [depth << level], "silu", norm=True))
            height, width, channels = math.ceil(height / stride), math.ceil(width / stride), depth << level
        self.network = MLP(height * width * channels, hidden_sizes[-1:] if depth else hidden_sizes, "silu", norm=True)
        self.output_size = hidden_sizes[-1]

    def forward(self, images: Tensor) -> Tensor:
        maps = self.standardize(images)
        for stride, convolution in zip(self.strides, self.convolutions, strict=True):
            maps = convolution(_patches(maps, stride))
        return self.network(maps.flatten(1))

    def standardize(self, images: Tensor) -> Tensor:
        """As `normalizer(scale_pixels(images))`, but in one buffer, which takes a fraction of the time."""
        mean, scale = 127.5 * (self.normalizer.mean + 1), self.normalizer.scale / 127.5
        return images.to(torch.float32, copy=True).sub_(mean).mul_(scale).clamp_(-CLIP, CLIP)


class PixelDecoder(nn.Module):
    """`PixelEncoder`'s convolutions, transposed: from `[B, inputs]` features to `[B, H, W, C]` standardised pixels."""

    def __init__(self, inputs: int, shape: Sequence[int], depth: int) -> None:
        super().__init__()
        self.shape, self.strides = shape, _strides(shape)
        depths = [shape[2], *(depth << level for level in range(len(self.strides)))]
        self.seed_shape = (*(math.ceil(side / math.prod(self.strides)) for side in shape[:2]), depths[-1])
        self.seed = linear(inputs, math.prod(self.seed_shape), 1.0)
        self.convolutions = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(wide), nn.SiLU(), linear(wide, stride**2 * narrow, 0.5))
            for stride, narrow, wide in zip(self.strides, depths, depths[1:], strict=False)
        )

    def forward(self, features: Tensor) -> Tensor:
        maps = self.seed(features).unflatten(1, self.seed_shape)
        for stride, convolution in reversed([*zip(self.strides, self.convolutions, strict=True)]):
            maps = convolution(maps).unflatten(3, (stride, -1)).transpose(2, 3).flatten(1, 2)
            maps = maps.reshape(*maps.shape[:2], maps.shape[2] * stride, -1)
        return maps[:, : self.shape[0], : self.shape[1]]


def _strides(shape: Sequence[int]) -> list[int]:
    """Each kernel is as large as its stride, so a convolution is a linear layer: cheap, and preconditioned by SOAP."""
    strides = [4 if min(shape[:2]) >= 24 else 2]
    while max(shape[:2]) > SMALLEST_SIDE * math.prod(strides):
        strides.append(2)
    return strides


def _patches(maps: Tensor, size: int) -> Tensor:
    """From `[B, H, W, C]` to `[B, H / size, W / size, size² C]`, padded with zeros."""
    if any(padding := (0, 0, 0, -maps.shape[2] % size, 0, -maps.shape[1] % size)):
        maps = functional.pad(maps, padding)
    return maps.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3).flatten(3)

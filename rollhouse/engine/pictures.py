"""Which Boxes a network treats as images, and how each layout becomes `[height, width, channels]`."""

import math
from dataclasses import dataclass

import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.spaces import Space, layout

LEAST_SIDE, MOST_CHANNELS, MOST_FRAMES = 16, 16, 64
_LEAST_OBLONG_SIDE = 32  # below this, two unequal axes of arbitrary numbers are more likely a table
_WHITE = 255.0


class ByteImagesBox(spaces.Box):
    """A Box of a stored network that reads only 3-D uint8 arrays as images, and those as they are."""


@dataclass(frozen=True)
class Picture:
    """Pixels are `[..., height, width, channels]` from 0 to 255. Stacked frames lie along the channels, oldest first.

    Bytes stay bytes. Anything else becomes float32, and is neither rounded nor clipped.
    """

    shape: tuple[int, ...]  # the observation's
    axis: int  # of the height; the width follows it
    dtype: torch.dtype
    bounds: tuple[float, float] | None  # black and white. Without them, symlog brings any values into range
    rgb: bool

    @property
    def pixel_shape(self) -> tuple[int, int, int]:
        height, width = self.shape[self.axis : self.axis + 2]
        return height, width, math.prod(self.shape) // (height * width)

    @property
    def is_bytes(self) -> bool:
        return self.dtype == torch.uint8 and self.bounds == (0, _WHITE)

    def to_pixels(self, obs: Tensor) -> Tensor:
        """`obs` may have any batch axes, height and width."""
        axes = len(self.shape)
        if self.axis:
            obs = obs.movedim(self._sides, (-axes, 1 - axes))
        if axes != 3:
            obs = obs.unsqueeze(-1) if axes == 2 else obs.flatten(-2)
        if self.is_bytes:
            return obs
        values = obs.float()
        if self.bounds is None:
            return (values.sign() * values.abs().log1p() + 1) * (_WHITE / 2)
        low, high = self.bounds
        return (values - low) * (_WHITE / (high - low))

    def from_pixels(self, pixels: Tensor) -> Tensor:
        """The inverse of `to_pixels`, within the bounds."""
        if self.bounds is None:
            values = pixels / (_WHITE / 2) - 1
            values = values.sign() * values.abs().expm1()
        else:
            low, high = self.bounds
            values = (low + pixels * ((high - low) / _WHITE)).clamp(low, high)
        values = values if self.dtype.is_floating_point else values.round().to(self.dtype)
        others = (*self.shape[: self.axis], *self.shape[self.axis + 2 :])
        axes = len(self.shape)
        return values.reshape((*values.shape[:-1], *others)).movedim((-axes, 1 - axes), self._sides)

    @property
    def _sides(self) -> tuple[int, int]:
        return self.axis - len(self.shape), self.axis + 1 - len(self.shape)


def picture(leaf: Space) -> Picture | None:
    """How to read a Box of `[(frames), height, width, (channels)]` or `[(frames), channels, height, width]`."""
    if not isinstance(leaf, spaces.Box) or (axis := _height_axis(leaf.shape)) is None:
        return None
    shape, dtype = leaf.shape, layout(leaf).torch_dtype
    if isinstance(leaf, ByteImagesBox):
        is_read = dtype == torch.uint8 and len(shape) == 3 and (axis == 0 or shape[0] <= MOST_CHANNELS)
        return Picture(shape, axis, dtype, (0, _WHITE), axis == 0 and shape[2] == 3) if is_read else None
    low, high = float(leaf.low.min()), float(leaf.high.max())
    uniform = bool((leaf.low == leaf.low.flat[0]).all() and (leaf.high == leaf.high.flat[0]).all())
    if len(shape) == 2:
        looks_like_one = (
            (low, high) in ((0, 1), (0, _WHITE)) or shape[0] == shape[1] or min(shape) >= _LEAST_OBLONG_SIDE
        )
        if not (uniform and looks_like_one):
            return None
    bounds = (low, high) if uniform and 0 <= low < high <= _WHITE else None
    if dtype == torch.uint8 and high >= 16:  # these fill enough of a byte's range as they are
        bounds = (0, _WHITE)
    colours = shape[axis + 2 :] or shape[:axis][-1:]
    return Picture(shape, axis, dtype, bounds, colours == (3,) and bounds is not None)


def _height_axis(shape: tuple[int, ...]) -> int | None:
    """Channels come last if they can. An axis before the height is no longer than a side."""
    for axis in (len(shape) - 3, len(shape) - 2) if len(shape) <= 4 else ():
        if axis < 0:
            continue
        side = min(shape[axis : axis + 2])
        leading = all(size <= MOST_CHANNELS or size <= min(MOST_FRAMES, side - 1) for size in shape[:axis])
        if side >= LEAST_SIDE and leading and all(size <= MOST_CHANNELS for size in shape[axis + 2 :]) and min(shape):
            return axis
    return None

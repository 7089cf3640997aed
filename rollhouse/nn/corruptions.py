"""Image corruptions. Each takes a strength, and `[B]` random keys.

Images are `[B, C, H, W]` floats in [0, 1], and gradients pass through them. Frames are uint8 `[B, H, W, C]`, on which
the same corruptions are faster.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.engine.tensors import on_host
from rollhouse.nn import corruption_kernels as kernels

FOG_SHADE, FOG_PATCHES, COVER_SHADE = 0.8, 4, 0.5


def to_unit(frames: Tensor) -> Tensor:
    """From frames to images."""
    return frames.permute(0, 3, 1, 2) / 255


def to_frames(images: Tensor, whole: bool = True) -> Tensor:
    """From images to frames. Unless `whole`, they are not rounded to uint8, and keep their gradient."""
    if whole and on_host(images) and images.dtype == torch.float32 and images.is_contiguous():
        rows, channels, *size = images.shape
        found = kernels.frames_of(images.detach().flatten(2).numpy(), (0,) * channels)
        return torch.from_numpy(found).view(rows, *size, channels)
    frames = images.permute(0, 2, 3, 1).clamp(0, 1) * 255
    return frames.round().to(torch.uint8).contiguous() if whole else frames


def _flat(frames: Tensor) -> kernels.Bytes:
    return frames.contiguous().flatten(1).numpy()


def mixed_frames(frames: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Apply a separable filter, such as a blur or a resize: `down` is `[H', H]`, and `across` is `[W', W]`."""
    rows, height, width, channels = frames.shape
    if on_host(frames):
        images = torch.from_numpy(kernels.planes_of(_flat(frames), (0,) * channels)).view(rows, channels, height, width)
    else:
        images = to_unit(frames).contiguous()
    return to_frames(down @ images @ across.T)


def resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Bicubic, with an antialiasing filter where it shrinks."""
    if images.shape[2:] == size:
        return images
    return functional.interpolate(images, size, mode="bicubic", antialias=True)


def resize_matrix(length: int, wanted: int) -> Tensor:
    """The `[wanted, length]` matrix of `resized` along one axis."""
    return resized(torch.eye(length)[None, None], (wanted, length))[0, 0]


def noisy(values: Tensor, std: float, keys: Tensor) -> Tensor:
    """Add Gaussian noise to `[B, ...]` values."""
    return values + std * random.normal(keys, math.prod(values.shape[1:])).view(values.shape)


class FrameNoise:
    """`noisy` for frames. It maps the same uniform draws through the CDF of the noise rounded to integers."""

    def __init__(self, std: float, device: torch.device) -> None:
        between = (torch.arange(-255, 255, dtype=torch.float64) + 0.5) / (255 * std)
        edges = (torch.special.ndtr(between) * 2**kernels.DRAW_BITS).round().long().numpy()
        firsts = np.arange(2**kernels.GUIDE_BITS) << (kernels.DRAW_BITS - kernels.GUIDE_BITS)
        self._tables = np.append(edges, 2**kernels.DRAW_BITS), edges.searchsorted(firsts, "right").astype(np.int16)
        self._edges = torch.tensor(edges, device=device)

    def __call__(self, frames: Tensor, keys: Tensor) -> Tensor:
        rows, height, width, channels = frames.shape
        if on_host(frames):
            found = kernels.add_noise(_flat(frames), keys.contiguous().numpy(), *self._tables, (0,) * channels)
            return torch.from_numpy(found).view(frames.shape)
        draws = (random.uniform(keys, channels * height * width) * 2**kernels.DRAW_BITS).long()
        moves = torch.bucketize(draws, self._edges, right=True).view(rows, channels, height, width) - 255
        return (frames + moves.permute(0, 2, 3, 1)).clamp(0, 255).to(torch.uint8).contiguous()


def blur_matrix(length: int, sigma: float, device: torch.device) -> Tensor:
    """The `[length, length]` matrix of a Gaussian blur along one axis."""
    places = torch.arange(length, device=device)
    weights = (-0.5 * ((places - places.unsqueeze(1)) / max(sigma, 1e-3)).square()).softmax(1)
    return weights * (weights > 1e-12)  # the far tail is subnormal, which some CPUs multiply very slowly


def blurred(images: Tensor, sigma: float, keys: Tensor) -> Tensor:
    """Gaussian blur of images, with `sigma` in pixels."""
    down, across = (blur_matrix(length, sigma, images.device) for length in images.shape[2:])
    return down @ images @ across.T


def _fog_opacity(size: Sequence[int], density: float, keys: Tensor) -> Tensor:
    patches = random.uniform(keys, FOG_PATCHES**2).view(-1, 1, FOG_PATCHES, FOG_PATCHES)
    cloud = functional.interpolate(patches, size, mode="bilinear", align_corners=True)
    return cloud.mul_(2).add_(2).mul_(density).div_(3).clamp_(max=1)


def fogged(images: Tensor, density: float, keys: Tensor) -> Tensor:
    """Blends towards light grey, by `density` on average, and by up to a third more or less from place to place."""
    return images + (FOG_SHADE - images) * _fog_opacity(images.shape[2:], density, keys)


def fogged_frames(frames: Tensor, density: float, keys: Tensor) -> Tensor:
    """`fogged` for frames."""
    if not on_host(frames):
        return to_frames(fogged(to_unit(frames), density, keys))
    opacity = _fog_opacity(frames.shape[1:3], density, keys).flatten(1).numpy()
    found = kernels.blend(_flat(frames), np.float32(FOG_SHADE), opacity, (0,) * frames.shape[3])
    return torch.from_numpy(found).view(frames.shape)


def _rectangle(size: Sequence[int], share: float, keys: Tensor) -> list[Tensor]:
    """The masks of the rows, `[B, H]`, and of the columns, `[B, W]`, that a random rectangle covers."""
    places, covered = random.uniform(keys, 2), []
    for axis, length in enumerate(size):
        side = round(length * share**0.5)
        offset = torch.arange(length, device=keys.device) - (places[:, axis, None] * (length - side + 1)).long()
        covered.append((offset >= 0) & (offset < side))
    return covered


def occluded(images: Tensor, share: float, keys: Tensor) -> Tensor:
    """Cover the fraction `share` of each image with a grey rectangle of the image's aspect ratio."""
    down, across = _rectangle(images.shape[2:], share, keys)
    return torch.where(down[:, None, :, None] & across[:, None, None], COVER_SHADE, images)


def occluded_frames(frames: Tensor, share: float, keys: Tensor) -> Tensor:
    """`occluded` for frames."""
    down, across = (255 * side.to(torch.uint8) for side in _rectangle(frames.shape[1:3], share, keys))
    return covered_frames(frames, down[:, :, None] & across.repeat_interleave(frames.shape[3], 1)[:, None])


def covered_frames(frames: Tensor, cover: Tensor) -> Tensor:
    """Grey where `cover`, `[(B), H, W * C]`, is 255 and not 0. On the CPU, `where` takes many times as long."""
    lines = frames.flatten(2)
    return (lines ^ round(255 * COVER_SHADE)).bitwise_and_(cover).bitwise_xor_(lines).reshape(frames.shape)


Corruption = Callable[[Tensor, float, Tensor], Tensor]
# Each with its default strength.
CORRUPTIONS: dict[str, tuple[Corruption, float]] = {
    "noise": (noisy, 0.1),
    "blur": (blurred, 1.0),
    "fog": (fogged, 0.4),
    "occlusion": (occluded, 0.1),
}

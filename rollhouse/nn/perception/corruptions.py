"""What a bad camera does to images. Each function takes a strength, and a key for each image."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.data.pictures import stretched
from rollhouse.engine import random
from rollhouse.errors import InputError

FOG_SHADE, FOG_PATCHES, COVER_SHADE = 0.8, 4, 0.5


def to_unit(frames: Tensor) -> Tensor:
    """From `[B, H, W, C]` pixels of 0 to 255."""
    return frames.permute(0, 3, 1, 2) / 255


def to_frames(images: Tensor, whole: bool = True) -> Tensor:
    """The inverse of `to_unit`. Frames that are not `whole` stay floats, and keep their gradient."""
    frames = images.permute(0, 2, 3, 1).clamp(0, 1) * 255
    return frames.round().to(torch.uint8).contiguous() if whole else frames


def resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Bicubic, with an antialiasing filter where it shrinks."""
    if images.shape[2:] == size:
        return images
    return functional.interpolate(images, size, mode="bicubic", antialias=True)


def noisy(values: Tensor, std: float, keys: Tensor) -> Tensor:
    return values + std * random.normal(keys, math.prod(values.shape[1:])).view(values.shape)


def blur_matrix(length: int, sigma: float, device: torch.device) -> Tensor:
    places = torch.arange(length, device=device)
    return (-0.5 * ((places - places.unsqueeze(1)) / max(sigma, 1e-3)).square()).softmax(1)


def blurred(images: Tensor, sigma: float, keys: Tensor) -> Tensor:
    down, across = (blur_matrix(length, sigma, images.device) for length in images.shape[2:])
    return down @ images @ across.T


def mask_of(mask: str, size: tuple[int, int]) -> Tensor:
    """True where a camera sees: outside a central box of the share `mask`, or where the picture `mask` is light."""
    try:
        share = float(mask)
    except ValueError:
        return torch.from_numpy(stretched(mask, *size).mean(-1) > 127)
    if not 0 <= share <= 1:
        raise InputError(f"a mask is a picture file or a share from 0 to 1, not {mask}")
    down, across = ((torch.arange(side) + 0.5 - side / 2).abs() >= side * share**0.5 / 2 for side in size)
    return down.unsqueeze(1) | across


def fogged(images: Tensor, density: float, keys: Tensor) -> Tensor:
    """Blends towards light grey, by `density` on average, and by up to a third more or less from place to place."""
    patches = random.uniform(keys, FOG_PATCHES**2).view(-1, 1, FOG_PATCHES, FOG_PATCHES)
    cloud = functional.interpolate(patches, images.shape[2:], mode="bilinear", align_corners=True)
    return images + (FOG_SHADE - images) * (density * (2 + 2 * cloud) / 3).clamp(max=1)


def occluded(images: Tensor, share: float, keys: Tensor) -> Tensor:
    """Covers `share` of each image by a grey rectangle of the image's proportions."""
    places, covered = random.uniform(keys, 2), []
    for axis, length in enumerate(images.shape[2:]):
        side = round(length * share**0.5)
        offset = torch.arange(length, device=images.device) - (places[:, axis, None] * (length - side + 1)).long()
        covered.append((offset >= 0) & (offset < side))
    return torch.where(covered[0][:, None, :, None] & covered[1][:, None, None], COVER_SHADE, images)


Corruption = Callable[[Tensor, float, Tensor], Tensor]
# With the strength that each has by default.
CORRUPTIONS: dict[str, tuple[Corruption, float]] = {
    "noise": (noisy, 0.1),
    "blur": (blurred, 1.0),
    "fog": (fogged, 0.4),
    "occlusion": (occluded, 0.1),
}

"""Sampling from a prior, with or without guidance. Each image has its own key, and no row affects another."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.errors import InputError
from rollhouse.nn.corruptions import to_frames
from rollhouse.nn.layers import scale_pixels
from rollhouse.world_models.diffusion.prior import NOTHING, Condition, Denoiser


def signed(frames: Tensor) -> Tensor:
    """Images `[B, C, H, W]` from -1 to 1, of frames `[B, H, W, C]` from 0 to 255."""
    return scale_pixels(frames.permute(0, 3, 1, 2))


def as_frames(images: Tensor) -> Tensor:
    """The inverse of `signed`, as uint8."""
    return to_frames((images + 1) / 2)


def gaussian(keys: Tensor, shape: Sequence[int]) -> Tensor:
    """Standard normal noise `[*keys.shape, *shape]`."""
    return random.normal(keys, math.prod(shape)).view(*keys.shape, *shape)


def timesteps(prior: Denoiser, steps: int, start: float = 1.0) -> list[tuple[int, int]]:
    """Each step's t, with the next. They fall evenly from the share `start` of the schedule to 0."""
    highest = max(1, round(start * prior.steps))
    if not 1 <= steps <= highest or not 0 < start <= 1:
        raise InputError(f"sampling takes from 1 to {highest} steps from a start of up to 1, not {steps} from {start}")
    return list(pairwise(round(highest * left / steps) for left in range(steps, -1, -1)))


def transition(clean: Tensor, noise: Tensor, level: float, fresh: float) -> tuple[Tensor, float]:
    """DDIM's mean and variance at `level` (ᾱ), where the fraction `fresh` of the noise is resampled."""
    return math.sqrt(level) * clean + math.sqrt((1 - fresh) * (1 - level)) * noise, fresh * (1 - level)


def ancestral_step(prior: Denoiser, clean: Tensor, noise: Tensor, t: int, after: int, keys: Tensor) -> Tensor:
    """DDPM's own step, across any number of the schedule's."""
    now, level = prior.levels[t], prior.levels[after]
    mean, variance = transition(clean, noise, level, min(1.0, (1 - now / level) / (1 - now)))
    return mean + math.sqrt(variance) * gaussian(random.fold(keys, t), clean.shape[1:])


def guided(base: Tensor, conditional: Tensor, unconditional: Tensor, weight: float) -> Tensor:
    """Classifier-free guidance where `base` is `unconditional`. An error that the other two share cancels."""
    return base + weight * (conditional - unconditional)


def sample(
    prior: Denoiser,
    shape: Sequence[int],
    keys: Tensor,
    steps: int,
    condition: Condition = NOTHING,
    *,
    around: Tensor | None = None,
    start: float = 1.0,
    distance: Callable[[Tensor], Tensor] | None = None,
    strength: float = 0.0,
) -> Tensor:
    """Images of `shape`, from noise or else from the images `around`, noised to the share `start` of the schedule.

    Each step then moves by `strength` against the gradient of each predicted image's `distance`, through the U-Net.
    """
    path, images = timesteps(prior, steps, start), gaussian(random.fold(keys, 0), shape)
    images = images if around is None else prior.noised(around, path[0][0], images)
    for t, after in path:
        with torch.set_grad_enabled(distance is not None):
            images = images.detach().requires_grad_(distance is not None)
            clean, noise = prior.denoise(images, t, condition)
            gradient = 0 if distance is None else torch.autograd.grad(distance(clean).sum(), images)[0]
        images = ancestral_step(prior, clean.detach(), noise.detach(), t, after, keys) - strength * gradient
    return images.clamp(-1, 1) if prior.clips else images

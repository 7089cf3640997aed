"""FPS and FPS-SMC (Dou and Song, 2024): noising the measurement beside the image makes restoring a filter."""

import math
import os

import torch
from torch import Tensor, nn

from rollhouse.engine import random
from rollhouse.errors import InputError
from rollhouse.methods.fps.operators import Operator, operator_of
from rollhouse.world_models.diffusion.prior import DEFAULT_PRIOR, NOTHING, Condition, Denoiser, Prior, load_prior
from rollhouse.world_models.diffusion.sampling import as_frames, descent, gaussian, signed, transition

FRESH, LEAST_NOISE, PIXELS_AT_ONCE = 0.95, 1 / 255, 2**16


def measurement_path(operator: Operator, seen: Tensor, levels: list[float], fresh: float, keys: Tensor) -> list[Tensor]:
    """`seen` at each signal level, from the noisiest on, noised as DDIM noises the image."""
    shape = (seen.shape[1], *operator.size)
    noise, path = operator(gaussian(random.fold(keys, 0), shape)), []
    for index, level in enumerate(levels, 1):
        path.append(math.sqrt(level) * seen + math.sqrt(1 - level) * noise)
        noise = math.sqrt(1 - fresh) * noise + math.sqrt(fresh) * operator(gaussian(random.fold(keys, index), shape))
    return path


@torch.no_grad()
def filter_particles(
    prior: Denoiser,
    operator: Operator,
    seen: Tensor,
    keys: Tensor,
    deviation: float,
    steps: int,
    particles: int = 1,
    fresh: float = FRESH,
    condition: Condition = NOTHING,
) -> tuple[Tensor, Tensor]:
    """`[B, particles, C, H, W]`, equally likely; and each row's effective sample size, averaged over the steps."""
    times, shape = descent(prior, steps), (seen.shape[1], *operator.size)
    levels = [prior.levels[t] for t, _ in times]
    path = measurement_path(operator, seen, levels, fresh, random.fold(keys, 0))
    mean, s, sizes = seen.new_zeros(len(seen), particles, *shape), 1.0, []
    rows = torch.arange(len(seen), device=seen.device).unsqueeze(1)
    for (t, after), level, measured in zip(times, levels, path, strict=True):
        own, r = random.bits(random.fold(keys, t), particles), deviation**2 * level
        if particles > 1:  # the weight depends only on the ancestor, so resampling can come first
            gap = measured.unsqueeze(1) - operator(mean)
            weights = (-0.5 * gap * operator.solve(gap, s, r)).sum((2, 3, 4)).softmax(1)
            sizes.append(1 / weights.square().sum(1))
            chosen = torch.searchsorted(weights.cumsum(1), random.uniform(random.fold(own, 0), 1)[..., 0])
            mean = mean[rows, chosen.clamp(max=particles - 1)]
        # A draw from the transition, corrected towards a perturbed measurement, is a draw from their product.
        images = mean + math.sqrt(s) * gaussian(random.fold(own, 1), shape)
        gap = measured.unsqueeze(1) + math.sqrt(r) * gaussian(random.fold(own, 2), seen.shape[1:]) - operator(images)
        images = images + s * operator.adjoint(operator.solve(gap, s, r))
        mean, s = transition(*prior.denoise(images.flatten(0, 1), t, condition), prior.levels[after], fresh)
        mean = mean.unflatten(0, images.shape[:2])
    return mean, torch.stack(sizes).mean(0) if sizes else seen.new_ones(len(seen))


class Restorer(nn.Module):
    """Restores frames of one `shape`, `(H, W, C)`, from the damage that the other arguments name.

    Frames that are smaller than the prior's own are taken to have been resized, unless `height` and `width` say more.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        prior: Prior | str | os.PathLike[str] = DEFAULT_PRIOR,
        *,
        mask: str = "",
        blur: float = 0.0,
        height: int = 0,
        width: int = 0,
        noise: float = 0.025,
        steps: int = 20,
        particles: int = 1,
        runs: int = 1,
    ) -> None:
        super().__init__()
        if not (blur >= 0 and 0 <= noise <= 1 and min(particles, runs) >= 1):
            raise InputError("blur must be at least 0, noise from 0 to 1, and particles and runs at least 1")
        self.prior = prior if isinstance(prior, Prior) else load_prior(prior)
        self.shape, seen, native = tuple(shape), (shape[0], shape[1]), self.prior.native_sizes[None]
        usual = native if not mask and seen[0] <= native[0] and seen[1] <= native[1] else seen
        self.size = height or usual[0], width or height or usual[1]
        self.prior.require_shape(shape[2], *self.size)
        self.operator = operator_of(seen, self.size, mask, blur)
        self.deviation, self.particles, self.runs = 2 * max(noise, LEAST_NOISE), particles, runs
        self.steps = len(descent(self.prior, steps))

    def draws(self, seen: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """For images from -1 to 1: one particle of each independent run, `[B, runs, C, H, W]`; and the sample sizes."""
        seen, keys = seen.repeat_interleave(self.runs, 0), random.bits(keys, self.runs).flatten()
        most, parts = max(1, PIXELS_AT_ONCE // (math.prod(self.size) * self.particles)), []
        for own, own_keys in zip(
            *(part.split(len(seen) if seen.is_cuda else most) for part in (seen, keys)), strict=True
        ):
            condition = self.prior.of_label(None, len(own) * self.particles)
            terms = self.deviation, self.steps, self.particles, FRESH, condition
            found, sizes = filter_particles(self.prior, self.operator, own, own_keys, *terms)
            parts.append((found[:, 0], sizes))
        images, sizes = (torch.cat(part).unflatten(0, (-1, self.runs)) for part in zip(*parts, strict=True))
        return images, sizes.mean(1)

    def forward(self, frames: Tensor, seed: int = 0) -> tuple[Tensor, Tensor]:
        """For uint8 `[B, H, W, C]`: the runs' mean, in the same form; and their deviation, in levels of 255."""
        if frames.dtype != torch.uint8 or frames.shape[1:] != self.shape or not len(frames):
            raise InputError(f"this restorer takes uint8 frames {self.shape}, not {frames.dtype} {tuple(frames.shape)}")
        keys = random.bits(torch.tensor(random.derive_seed(seed, "fps"), device=frames.device), len(frames))
        images = self.draws(signed(frames), keys)[0]
        return as_frames(images.mean(1)), 127.5 * images.std(1, correction=int(self.runs > 1)).permute(0, 2, 3, 1)

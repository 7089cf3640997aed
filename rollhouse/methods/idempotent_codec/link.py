"""A camera link under a byte budget, whose perceptual decoder draws a frame with the same code (Xu et al., 2024)."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rollhouse.engine import random
from rollhouse.errors import InputError, unknown_name
from rollhouse.methods.idempotent_codec.network import STRIDE, Autoencoder
from rollhouse.world_models.diffusion.prior import DEFAULT_PRIOR, Prior, load_prior
from rollhouse.world_models.diffusion.sampling import as_frames, sample, signed, timesteps

CHUNK, DECODERS, CONSTRAINTS = 16, ("mse", "perceptual"), ("pixels", "code")


class Received(NamedTuple):
    """What a link delivers: uint8 `frames` `[B, H, W, C]`, and `[B]` statistics."""

    frames: Tensor
    sizes: Tensor  # each stream's bytes, on the first hop
    agreement: Tensor  # the share of the first hop's symbols that each frame encodes to again


class CameraLink(nn.Module):
    """`codec` is what `rollhouse fit idempotent-codec` wrote. Both decoders read the same streams."""

    def __init__(
        self,
        codec: str | os.PathLike[str],
        budget: int = 192,
        decoder: str = "mse",
        prior: Prior | str | os.PathLike[str] = DEFAULT_PRIOR,
        *,
        steps: int = 10,
        start: float = 0.2,
        strength: float = 1.0,
        constraint: str = "pixels",
    ) -> None:
        super().__init__()
        if decoder not in DECODERS:
            raise unknown_name("decoder", decoder, DECODERS)
        if constraint not in CONSTRAINTS:
            raise unknown_name("constraint", constraint, CONSTRAINTS)
        if budget < 1 or not strength >= 0:
            raise InputError(
                f"the budget must be at least 1 byte and the strength at least 0, not {budget} and {strength}"
            )
        self.model, self.budget, self.constraint = Autoencoder.load(codec), budget, constraint
        self.steps, self.start, self.strength = steps, start, strength
        self.prior = None if decoder == "mse" else prior if isinstance(prior, Prior) else load_prior(prior)
        if self.prior:
            timesteps(self.prior, steps, start)

    def require_shape(self, height: int, width: int, channels: int) -> None:
        if channels != self.model.channels or height % STRIDE or width % STRIDE:
            wanted = f"{self.model.channels} channels and sides that are multiples of {STRIDE}"
            raise InputError(f"the codec takes frames of {wanted}, not {height} by {width} by {channels}")
        if self.prior:
            self.prior.require_shape(channels, height, width)

    def encode(self, frames: Tensor, finest: Sequence[int] | None = None) -> list[bytes]:
        """A stream of at most `budget` bytes for each of the `[B, H, W, C]` frames."""
        self.require_shape(*frames.shape[1:])
        return self.model.encode(signed(frames), self.budget, finest)

    def decode(self, streams: Sequence[bytes], size: Sequence[int]) -> Tensor:
        """Frames of `size`, `(H, W)`. The sampler's seed is the stream, so equal streams give equal frames."""
        return self._decoded(streams, *self.model.parse(streams, size))

    @torch.no_grad()
    def forward(self, frames: Tensor, hops: int = 1) -> Received:
        """After `hops` links in a row. A relay never encodes more finely than what it received."""
        first, size = self.encode(frames), frames.shape[1:3]
        symbols, levels = self.model.parse(first, size)
        frames = self._decoded(first, symbols, levels)
        for _ in range(hops - 1):
            frames = self.decode(self.encode(frames, levels.tolist()), size)
        same = self.model.symbols_of(signed(frames), levels).round() == symbols
        return Received(frames, torch.tensor([*map(len, first)]), same.float().mean((1, 2, 3)))

    @torch.no_grad()
    def _decoded(self, streams: Sequence[bytes], symbols: Tensor, levels: Tensor) -> Tensor:
        if self.prior is None:
            return as_frames(self.model.images_of(symbols, levels))
        keys = torch.tensor([random.derive_seed(0, stream.hex()) for stream in streams], device=levels.device)
        parts = zip(*(part.split(CHUNK) for part in (symbols, levels, keys)), strict=True)
        return as_frames(torch.cat([self._sampled(self.prior, *part) for part in parts]))

    def _sampled(self, prior: Prior, symbols: Tensor, levels: Tensor, keys: Tensor) -> Tensor:
        model = self.model
        blurry = model.images_of(symbols, levels)

        def distance(images: Tensor) -> Tensor:
            again = model.symbols_of(images, levels)
            gap = again - symbols if self.constraint == "code" else model.images_of(again, levels) - blurry
            return torch.linalg.vector_norm(gap, dim=(1, 2, 3))

        condition = prior.of_label(None, len(keys))
        terms = blurry.shape[1:], keys, self.steps, condition
        steering = distance if self.strength else None
        return sample(prior, *terms, around=blurry, start=self.start, distance=steering, strength=self.strength)

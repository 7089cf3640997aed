"""FSAR's trainable model (Zhang et al., 2024): discrete latents by STHQ, their Markov prior, and a pixel likelihood."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.engine.spaces import camera
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors
from rollhouse.methods.fsar.kernels import MEAN_BITS, POINT, SCALES, TOTAL
from rollhouse.nn.layers import MLP

TEMPERATURE, SMALLEST_SCALE, SCALE_STEP = 0.5, 0.1, 0.21  # a scale's index counts steps of its logarithm
MOST_LOST = 0.25  # the share of a batch's values at the floor, beyond which they are pulled back
_PRIOR_WIDTH, _OUTPUT_GAIN = 64, 4.0


def entmax(scores: Tensor) -> Tensor:
    """1.5-entmax: like a softmax, but low scores get exactly 0."""
    halves = scores / 2 - scores.max().detach() / 2
    ordered, count = halves.sort(descending=True).values, torch.arange(1, len(scores) + 1, device=scores.device)
    mean, square = ordered.cumsum(0) / count, ordered.square().cumsum(0) / count
    thresholds = mean - (1 / count - square + mean.square()).clamp(min=1e-12).sqrt()
    return (halves - thresholds[(thresholds <= ordered).sum() - 1]).clamp(min=0).square()


def hardmax(logits: Tensor, key: Tensor) -> Tensor:
    """STHQ: one-hot at the highest logit, with the gradient of a Gumbel-softmax draw."""
    gumbel = -(-random.uniform(key, logits.numel()).view_as(logits).log()).log()
    soft = ((logits + gumbel) / TEMPERATURE).softmax(-1)
    return functional.one_hot(logits.argmax(-1), logits.shape[-1]) + (soft - soft.detach())


def cumulative(probabilities: Tensor) -> Tensor:
    """Rows of frequencies that sum to `TOTAL`, none below 1, as running totals from 0."""
    spare = TOTAL - probabilities.shape[-1]
    counts = (probabilities.double() / probabilities.double().sum(-1, keepdim=True) * spare).floor().long() + 1
    counts.scatter_add_(-1, counts.argmax(-1, keepdim=True), TOTAL - counts.sum(-1, keepdim=True))
    return functional.pad(counts.cumsum(-1), (1, 0)).int()


def is_cumulative(tables: Tensor) -> bool:
    """Whether each row is one that `cumulative` could give. The kernels index with them unchecked."""
    return not tables[..., 0].any() and bool((tables[..., -1] == TOTAL).all() and tables.long().diff().min() >= 1)


def _mass(distance: Tensor, scale: Tensor) -> Tensor:
    """That of a Gaussian within half a level of `distance`, worked out in the tail where it is exact."""
    width = SMALLEST_SCALE * math.sqrt(2) * (scale * SCALE_STEP).exp()
    return (torch.erfc((distance.abs() - 0.5) / width) - torch.erfc((distance.abs() + 0.5) / width)) / 2


class LatentEncoder(nn.Module):
    """Halves the resolution, and has one residual block. It may run in floats, since any latents decode exactly."""

    def __init__(self, channels: int, width: int, codes: int) -> None:
        super().__init__()
        self.down, self.near = nn.Conv2d(channels, width, 4, 2), nn.Conv2d(width, width, 3, padding=1)
        self.mix, self.codebook = nn.Linear(width, width), nn.Parameter(torch.randn(codes, width) * 0.2)
        self.use = nn.Parameter(torch.zeros(codes))
        with torch.no_grad():  # what a pixel costs depends on its contrast, and hardly on its brightness
            self.down.weight.sub_(self.down.weight.mean((2, 3), keepdim=True)).mul_(16)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Vectors `[B, rows, columns, width]`, their logits for each code, and the log of each code's weight."""
        height, width = frames.shape[1:3]
        images = functional.pad(frames.permute(0, 3, 1, 2) / 255, (1, 1 + width % 2, 1, 1 + height % 2), "replicate")
        first = self.down(images.contiguous(memory_format=torch.channels_last)).tanh()
        vectors = first.permute(0, 2, 3, 1) + self.mix(self.near(first).relu().permute(0, 2, 3, 1))
        weights = entmax(self.use)
        kept = torch.where(weights > 0, weights.clamp(min=1e-20).log(), -1e4)
        return vectors, vectors @ self.codebook.T - self.codebook.square().sum(1) / 2 + kept, kept


class FSARModel(nn.Module):
    """Its buffers hold the integer form of all that decoding needs. `compile_tables` brings them up to date."""

    def __init__(self, settings: Mapping[str, Any], channels: int) -> None:
        super().__init__()
        self.codes, width, self.quantizer = settings["codes"], settings["width"], settings["quantizer"]
        self.channels, self.encoder = channels, LatentEncoder(channels, width, self.codes)
        self.context = nn.Embedding(self.codes + 1, width)
        self.prior = MLP(2 * width, [_PRIOR_WIDTH] * 2, "relu").with_output(self.codes, 0.1)
        self.near = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.mix, self.out = nn.Linear(width, width), nn.Linear(width, 8 * channels)
        # Of the pixels to the left, above and between, and of this pixel's earlier channels.
        before = torch.eye(channels).roll(1, 0).tril(-1)
        own = torch.eye(channels) - before
        self.linear = nn.Parameter(torch.stack([own, own, -own, before], 1))
        with torch.no_grad():
            self.out.weight.mul_(0.1)
            self.out.bias.view(4, 2, channels).copy_(torch.tensor([[0.0], [18 / _OUTPUT_GAIN]]))
        for name, table in self._tables().items():
            self.register_buffer(f"table_{name}", table)

    @classmethod
    def untrained(cls, settings: Mapping[str, Any], spec: EnvSpec) -> Self:
        return cls(settings, camera(spec.observation_space, settings["key"])[1][2])

    def log_prior(self) -> Tensor:
        """`[left, top, code]`, where the last context stands for the border."""
        states = self.context.weight
        pairs = torch.cat(torch.broadcast_tensors(states.unsqueeze(1), states.unsqueeze(0)), -1)
        return self.prior(pairs)

    def losses(self, frames: Tensor, key: Tensor) -> Tensors:
        """Nats for each value of the uint8 frames."""
        vectors, logits, kept = self.encoder(frames)
        latents, codebook = logits.argmax(-1), self.encoder.codebook
        if self.quantizer == "sthq":
            quantising = (vectors - hardmax(logits, key) @ codebook).square().sum() / 2
        else:
            chosen = functional.embedding(latents, codebook)
            quantising = ((vectors.detach() - chosen).square() + (vectors - chosen.detach()).square() / 4).sum() / 2
        framed = functional.pad(latents, (1, 0, 1, 0), value=self.codes)
        indices = (framed[:, 1:, :-1] * (self.codes + 1) + framed[:, :-1, 1:]) * self.codes + latents
        prior = -(self.log_prior() + kept).log_softmax(-1).flatten().index_select(0, indices.flatten()).sum()
        # The decoder's gradient goes straight to the encoder.
        given = functional.embedding(latents, codebook.detach()) + (vectors - vectors.detach())
        totals = {"pixels": self._pixel_cost(frames, given), "latents": prior, "quantising": quantising}
        return {name: total / frames.numel() for name, total in totals.items()}

    def _pixel_cost(self, frames: Tensor, given: Tensor) -> Tensor:
        near = self.near(given.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        outputs = _OUTPUT_GAIN * self.out((given + self.mix(near.relu())).relu())
        outputs = outputs.unflatten(-1, (2, 2, -1)).transpose(2, 3).flatten(1, 2).flatten(2, 3)
        shift, scale = outputs[:, : frames.shape[1], : frames.shape[2]].chunk(2, -1)
        pixels = functional.pad(frames.float(), (0, 0, 1, 0, 1, 0))
        around = torch.cat([pixels[:, 1:, :-1], pixels[:, :-1, 1:], pixels[:, :-1, :-1], pixels[:, 1:, 1:]], -1)
        mean = (shift + around @ self._causal().flatten(1).T).clamp(0, 255)
        mass = _mass(frames - mean, scale + (scale.clamp(0, SCALES - 1) - scale).detach())
        # On flat graphics the scales shrink until a step throws most values into the floor, which has no gradient.
        lost = mass < 1 / TOTAL
        pull = ((frames - mean).abs() - scale) * lost * (lost.float().mean() > MOST_LOST)
        return (pull - pull.detach() - (mass * (1 - 256 / TOTAL) + 1 / TOTAL).log()).sum()

    def _causal(self) -> Tensor:
        """Each channel's weights on one channel sum to 1 or to 0, so that brightness alone predicts no change."""
        left, top, _, here = self.linear.unbind(1)
        here = here.tril(-1)
        return torch.stack([left, top, torch.eye(len(left), device=left.device) - left - top - here, here], 1)

    @torch.no_grad()
    def _tables(self) -> Tensors:
        codebook, device = self.encoder.codebook, self.linear.device
        linear = (self._causal() * 2**POINT).round()
        linear[:, 2] += torch.eye(self.channels, device=device) * 2**POINT - linear.sum(1)
        weights = {
            "taps": torch.einsum("oiyx,ki->yxko", self.near.weight, codebook).flatten(0, 1),
            "skip": codebook + self.mix.bias,
            "mix": self.mix.weight.T,
            "out": _OUTPUT_GAIN * self.out.weight.T,
            "out_bias": _OUTPUT_GAIN * self.out.bias,
            "linear": linear / 2**POINT,
        }
        distances = (
            torch.arange(256, device=device) - 128 - torch.arange(2**MEAN_BITS, device=device)[:, None] / 2**MEAN_BITS
        )
        use = entmax(self.encoder.use).log()
        return {name: (values * 2**POINT).round().int().contiguous() for name, values in weights.items()} | {
            "prior": cumulative((self.log_prior() + use).softmax(-1)),
            "pixels": cumulative(_mass(distances, torch.arange(SCALES, device=device).view(-1, 1, 1))),
        }

    def compile_tables(self) -> None:
        for name, table in self._tables().items():
            self.get_buffer(f"table_{name}").copy_(table)

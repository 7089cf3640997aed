"""Regression as classification: a number becomes weights on the two nearest of evenly spaced bins."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_SLOPE = 0.001


def symlog(values: Tensor) -> Tensor:
    return values.sign() * values.abs().log1p()


def symexp(values: Tensor) -> Tensor:
    # Not by `sign`, whose gradient is zero just where an untrained head starts.
    return torch.where(values < 0, -(-values).expm1(), values.expm1())


def signed_root(values: Tensor) -> Tensor:
    return values.sign() * ((values.abs() + 1).sqrt() - 1) + _SLOPE * values


def signed_square(values: Tensor) -> Tensor:
    """The inverse of `signed_root`, in a form that loses no digits near zero."""
    size, middle = values.abs(), 1 + 2 * _SLOPE
    root = 2 * size / (middle + (middle**2 + 4 * _SLOPE * size).sqrt())
    return values.sign() * root * (root + 2)


@dataclass(frozen=True)
class TwoHot:
    """`bins` bins from `-limit` to `limit`, on the scale that `squash` maps to and `expand` back from."""

    bins: int
    limit: float
    squash: Callable[[Tensor], Tensor] = symlog
    expand: Callable[[Tensor], Tensor] = symexp

    def encode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The lower of the two bins, and the weight of the upper."""
        place = (self.squash(values).clamp(-self.limit, self.limit) / self.limit + 1) * ((self.bins - 1) / 2)
        lower = place.nan_to_num().floor().clamp(max=self.bins - 2)
        return lower.long(), place - lower

    def loss(self, logits: Tensor, values: Tensor) -> Tensor:
        lower, upper_weight = self.encode(values.detach())
        log_probs = logits.log_softmax(-1).gather(-1, torch.stack([lower, lower + 1], -1))
        return -torch.lerp(log_probs[..., 0], log_probs[..., 1], upper_weight)

    def decode(self, logits: Tensor) -> Tensor:
        return self.expand(
            logits.softmax(-1) @ torch.linspace(-self.limit, self.limit, self.bins, device=logits.device)
        )

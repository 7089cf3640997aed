"""Two-hot regression: a scalar target becomes weights on the two nearest of evenly spaced bins."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_EPS = 0.001


def symlog(values: Tensor) -> Tensor:
    """`sign(x) * log(1 + |x|)`, as in DreamerV3."""
    return values.sign() * values.abs().log1p()


def symexp(values: Tensor) -> Tensor:
    """The inverse of `symlog`."""
    # Not by `sign`, whose gradient is zero just where an untrained head starts.
    return torch.where(values < 0, -(-values).expm1(), values.expm1())


def signed_root(values: Tensor) -> Tensor:
    """MuZero's value transform, `sign(x) * (sqrt(|x| + 1) - 1) + eps * x`."""
    return values.sign() * ((values.abs() + 1).sqrt() - 1) + _EPS * values


def signed_square(values: Tensor) -> Tensor:
    """The inverse of `signed_root`, in a form that loses no digits near zero."""
    size, middle = values.abs(), 1 + 2 * _EPS
    root = 2 * size / (middle + (middle**2 + 4 * _EPS * size).sqrt())
    return values.sign() * root * (root + 2)


@dataclass(frozen=True)
class TwoHot:
    """`bins` bins from `-limit` to `limit`, on the scale that `squash` maps to and `expand` back from."""

    bins: int
    limit: float
    squash: Callable[[Tensor], Tensor] = symlog
    expand: Callable[[Tensor], Tensor] = symexp

    def encode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The index of the lower bin, and the weight of the upper, each shaped like `values`."""
        place = (self.squash(values).clamp(-self.limit, self.limit) / self.limit + 1) * ((self.bins - 1) / 2)
        lower = place.nan_to_num().floor().clamp(max=self.bins - 2)
        return lower.long(), place - lower

    def loss(self, logits: Tensor, values: Tensor) -> Tensor:
        """The `[...]` cross-entropy of `[..., bins]` logits with the two-hot targets of `[...]` values."""
        lower, upper_weight = self.encode(values.detach())
        log_probs = logits.log_softmax(-1).gather(-1, torch.stack([lower, lower + 1], -1))
        return -torch.lerp(log_probs[..., 0], log_probs[..., 1], upper_weight)

    def decode(self, logits: Tensor) -> Tensor:
        """The `[...]` values that `[..., bins]` logits predict."""
        support = torch.linspace(-self.limit, self.limit, self.bins, device=logits.device)
        return self.expand(logits.softmax(-1) @ support)


class UnbiasedTwoHot(TwoHot):
    """Interpolates and averages on the values' own scale, so that an uncertain target decodes to its mean.

    `TwoHot` averages on the squashed scale, which shrinks a prediction the more, the less certain it is.
    """

    def encode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        lower, support = super().encode(values)[0], self._support(values.device)
        return lower, ((values - support[lower]) / support.diff()[lower]).clamp(0, 1)

    def decode(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) @ self._support(logits.device)

    def _support(self, device: torch.device) -> Tensor:
        return self.expand(torch.linspace(-self.limit, self.limit, self.bins, device=device))

"""Running means and variances, kept as buffers so that they are saved with the weights."""

import torch
from torch import Tensor, nn

from rollhouse.engine import distributed

CLIP = 10.0


def moments(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of the rows of `values`, over all processes, in float64."""
    values = values.double()
    count = distributed.total(values.new_tensor(len(values)))
    mean = distributed.total(values.sum(0)) / count.clamp(min=1)
    return count, mean, distributed.total((values - mean).square().sum(0)) / count.clamp(min=1)


class Normalizer(nn.Module):
    """Standardises by the statistics of all that `update` has seen. Calling it never changes them."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, *shape: int, least_variance: float = 1e-8) -> None:
        super().__init__()
        self.least_variance, self.frozen = least_variance, False
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-CLIP, CLIP)

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        if self.frozen:
            return
        count, mean, variance = moments(values.reshape(-1, *self.mean.shape))
        self.count += count.long()
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
        self.mean.add_(share * shift)
        self.scale.copy_((self.variance + self.least_variance).rsqrt())

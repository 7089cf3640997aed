"""The stochastic part of an RSSM's state. Each kind draws from given noise, or without any takes its mode."""

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.engine import random

UNIFORM_SHARE = 0.01
LEAST_STD = 0.1


class CategoricalLatent:
    """`variables` one-hot vectors, with straight-through gradients."""

    def __init__(self, variables: int, classes: int) -> None:
        self.variables, self.classes = variables, classes
        self.size = self.parameter_size = variables * classes

    def noise(self, key: Tensor) -> Tensor:
        return random.uniform(key, self.variables)

    def draw(self, parameters: Tensor, noise: Tensor | None) -> Tensor:
        probs = self._probs(parameters)
        if noise is None:
            chosen = probs.argmax(-1, keepdim=True)
        else:
            chosen = (probs.detach().cumsum(-1)[..., :-1] < noise.unsqueeze(-1)).sum(-1, keepdim=True)
        return (torch.zeros_like(probs).scatter_(-1, chosen, 1.0) + (probs - probs.detach())).flatten(-2)

    def divergence(self, posterior: Tensor, prior: Tensor) -> Tensor:
        seen = self._probs(posterior)
        return (seen * (seen / self._probs(prior)).log()).sum((-2, -1))

    def _probs(self, parameters: Tensor) -> Tensor:
        probs = parameters.unflatten(-1, (self.variables, self.classes)).softmax(-1)
        return (1 - UNIFORM_SHARE) * probs + UNIFORM_SHARE / self.classes


class GaussianLatent:
    """`size` real numbers. It is far cheaper than categoricals that carry as much, and its gradients are exact."""

    def __init__(self, size: int) -> None:
        self.size, self.parameter_size = size, 2 * size

    def noise(self, key: Tensor) -> Tensor:
        return random.normal(key, self.size)

    def draw(self, parameters: Tensor, noise: Tensor | None) -> Tensor:
        mean, std = self._moments(parameters)
        return mean if noise is None else torch.addcmul(mean, std, noise)

    def divergence(self, posterior: Tensor, prior: Tensor) -> Tensor:
        (mean, std), (prior_mean, prior_std) = self._moments(posterior), self._moments(prior)
        ratio = std / prior_std
        return ((ratio.square() + ((mean - prior_mean) / prior_std).square() - 1) / 2 - ratio.log()).sum(-1)

    def _moments(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = parameters.chunk(2, -1)
        return mean, functional.softplus(spread) + LEAST_STD

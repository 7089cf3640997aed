"""A CPU kernel for PPO's gradient on small MLPs, where autograd's bookkeeping costs more than the arithmetic.

The reference is `PPO.loss`, which covers every policy and device. A test holds the two equal.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rollhouse.engine.tensors import Tensors, section
from rollhouse.nn.actions import ILLEGAL, MIN_LOG_STD, Categorical, Gaussian
from rollhouse.nn.actor_critic import ActorCritic
from rollhouse.nn.compact import CompactPolicy
from rollhouse.nn.observations import join
from rollhouse.nn.optim import FlatAdam

Floats = NDArray[np.float32]


def fits(policy: ActorCritic) -> bool:
    """One agent's separate actor and critic, of tanh or ReLU layers, choosing one category or a Gaussian vector."""
    if not isinstance(policy, CompactPolicy) or policy.shared or policy.agent_shape or not policy.actor.weight.is_cpu:
        return False
    if not all(weights.requires_grad for weights in policy.parameters()):
        return False
    simple_head = isinstance(policy.head, Gaussian) or (isinstance(policy.head, Categorical) and policy.head.parts == 1)
    return simple_head and isinstance(policy.trunk[1], nn.Tanh | nn.ReLU)


class _Backprop:
    """Linear layers with an activation between them. `backward` writes into the optimiser's gradient."""

    def __init__(self, modules: list[nn.Module], optimizer: FlatAdam) -> None:
        self.tanh = isinstance(modules[1], nn.Tanh)
        layers: list[Any] = modules[::2]
        self.weights = [(layer.weight.detach(), layer.weight.detach().T, layer.bias.detach()) for layer in layers]
        self.gradients = [(optimizer.gradient_of(layer.weight), optimizer.gradient_of(layer.bias)) for layer in layers]
        self.inputs: list[Tensor] = []

    def forward(self, values: Tensor) -> Tensor:
        self.inputs = []
        for _, transposed, bias in self.weights:
            if self.inputs:
                values = values.tanh_() if self.tanh else values.relu_()
            self.inputs.append(values)
            values = torch.mm(values, transposed).add_(bias)
        return values

    def backward(self, upstream: Tensor) -> None:
        for index in reversed(range(len(self.weights))):
            inputs, (of_weight, of_bias) = self.inputs[index], self.gradients[index]
            torch.mm(upstream.T, inputs, out=of_weight)
            torch.sum(upstream, 0, out=of_bias)
            if index:
                upstream = torch.mm(upstream, self.weights[index][0])
                _through_activation(upstream.numpy().reshape(-1), inputs.numpy().reshape(-1), self.tanh)


class GradientKernel:
    def __init__(
        self, policy: Any, optimizer: FlatAdam, clip: float, entropy_weight: float, value_weight: float
    ) -> None:
        self.encoder, self.settings, self.value_weight = policy.encoder, (clip, entropy_weight), value_weight
        self.actor = _Backprop([*policy.trunk, policy.actor], optimizer)
        self.critic = _Backprop([*policy.critic], optimizer)
        self.spread: tuple[Floats, Floats] | None = None
        if isinstance(policy.head, Gaussian):
            self.spread = policy.head.log_std.detach().numpy(), optimizer.gradient_of(policy.head.log_std).numpy()

    def __call__(self, batch: Tensors) -> None:
        features = join(self.encoder(section("input", batch)))
        outputs = self.actor.forward(features)
        taken = batch["choice"].numpy(), batch["log_prob"].numpy(), batch["advantage"].numpy()
        if self.spread is not None:
            _gaussian_gradient(outputs.numpy(), *self.spread, *taken, *self.settings)
        else:
            if "action_mask" in batch:
                outputs.masked_fill_(~batch["action_mask"], ILLEGAL)
            _categorical_gradient(outputs.numpy(), *taken, *self.settings)
        self.actor.backward(outputs)
        error = self.critic.forward(features).sub_(batch["return"].unsqueeze(1))
        self.critic.backward(error.mul_(2 * self.value_weight / len(error)))


@numba.njit(cache=True)
def _through_activation(upstream: Floats, activated: Floats, tanh: bool) -> None:
    if tanh:
        for index in range(len(upstream)):
            upstream[index] *= np.float32(1) - activated[index] * activated[index]
    else:
        for index in range(len(upstream)):
            upstream[index] *= activated[index] > 0


@numba.njit(cache=True, inline="always")
def _surrogate_slope(log_ratio: float, advantage: float, clip: float) -> float:
    """The derivative of minus the clipped surrogate by the log-probability."""
    ratio = math.exp(log_ratio)
    clipped = ratio > 1 + clip if advantage > 0 else ratio < 1 - clip
    return 0.0 if clipped else -advantage * ratio


@numba.njit(cache=True)
def _categorical_gradient(
    logits: Floats, choice: NDArray[np.int64], old: Floats, advantage: Floats, clip: float, entropy_weight: float
) -> None:
    """Overwrites the logits with the loss's gradient by them."""
    count, choices = logits.shape
    odds = np.empty(choices)
    for row in range(count):
        peak, total, entropy = logits[row].max(), 0.0, 0.0
        for column in range(choices):
            odds[column] = math.exp(logits[row, column] - peak)
            total += odds[column]
        log_total = peak + math.log(total)
        for column in range(choices):
            entropy -= odds[column] / total * (logits[row, column] - log_total)
        slope = _surrogate_slope(logits[row, choice[row, 0]] - log_total - old[row], advantage[row], clip)
        for column in range(choices):
            probability = odds[column] / total
            from_entropy = entropy_weight * probability * (logits[row, column] - log_total + entropy)
            logits[row, column] = (slope * ((column == choice[row, 0]) - probability) + from_entropy) / count


@numba.njit(cache=True)
def _gaussian_gradient(
    means: Floats,
    log_std: Floats,
    of_log_std: Floats,
    choice: Floats,
    old: Floats,
    advantage: Floats,
    clip: float,
    entropy_weight: float,
) -> None:
    """Overwrites the means with the loss's gradient by them, and fills `of_log_std`."""
    count, size = means.shape
    floored = np.maximum(log_std, MIN_LOG_STD)
    precision, log_width = np.exp(-floored), floored.sum() + size * math.log(2 * math.pi) / 2
    by_log_std, deviation = np.full(size, -entropy_weight), np.empty(size)
    for row in range(count):
        log_prob = -log_width
        for column in range(size):
            deviation[column] = (choice[row, column] - means[row, column]) * precision[column]
            log_prob -= deviation[column] ** 2 / 2
        slope = _surrogate_slope(log_prob - old[row], advantage[row], clip) / count
        for column in range(size):
            means[row, column] = slope * deviation[column] * precision[column]
            by_log_std[column] += slope * (deviation[column] ** 2 - 1)
    of_log_std[:] = by_log_std * (log_std >= MIN_LOG_STD)

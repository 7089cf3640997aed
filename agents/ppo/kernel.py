"""PPO's passes on the CPU, for plain MLPs.

The reference is `PPO.loss`, which covers every policy and device. A test holds the two equal.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.tensors import Floats, Tensors, section
from rollhouse.nn.actions import ILLEGAL, MIN_LOG_STD, Categorical, Gaussian
from rollhouse.nn.actor_critic import ActorCritic
from rollhouse.nn.backprop import Backprop, squared_error_gradient, supports
from rollhouse.nn.compact import CompactPolicy
from rollhouse.nn.observations import join
from rollhouse.nn.optim import FlatAdam

LOGGED = "loss/policy", "loss/value", "policy/entropy", "policy/kl", "policy/clipped"
POLICY, VALUE, ENTROPY, KL, CLIPPED = range(len(LOGGED))
Sums = NDArray[np.float64]  # of each of these, over a minibatch


def fits(policy: ActorCritic) -> bool:
    """One agent's separate actor and critic, of tanh or ReLU layers, choosing one category or a Gaussian vector."""
    if not isinstance(policy, CompactPolicy) or policy.shared or policy.agent_shape:
        return False
    if not all(weights.requires_grad for weights in policy.parameters()):
        return False
    simple_head = isinstance(policy.head, Gaussian) or (isinstance(policy.head, Categorical) and policy.head.parts == 1)
    return simple_head and supports(policy.trunk)


class Kernel:
    def __init__(
        self, policy: Any, optimizer: FlatAdam, clip: float, entropy_weight: float, value_weight: float
    ) -> None:
        self.encoder, self.value_weight = policy.encoder, value_weight
        self.settings = float(clip), float(entropy_weight)
        self.actor = Backprop([*policy.trunk, policy.actor], optimizer)
        self.critic = Backprop(policy.critic, optimizer)
        self.spread: tuple[Floats, Floats] | None = None
        if isinstance(policy.head, Gaussian):
            self.spread = policy.head.log_std.detach().numpy(), optimizer.gradient_of(policy.head.log_std).numpy()

    def forward(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """The head's outputs, and the critic's input."""
        features = join(self.encoder.forward(inputs))
        return torch.from_numpy(self.actor.forward(features).copy()), features

    def values(self, features: Tensor) -> Tensor:
        return torch.from_numpy(self.critic.forward(features).copy())

    def differentiate(self, batch: Tensors, log: bool) -> Tensors:
        """Write the gradient of `PPO.loss` into the optimiser's, and return what that logs."""
        features = join(self.encoder.forward(section("input", batch)))
        outputs, sums = self.actor.forward(features), np.zeros(len(LOGGED))
        taken = batch["choice"].numpy(), batch["log_prob"].numpy(), batch["advantage"].numpy()
        if self.spread is not None:
            _gaussian_gradient(outputs, *self.spread, *taken, *self.settings, sums)
        else:
            if "action_mask" in batch:
                outputs[~batch["action_mask"].numpy()] = ILLEGAL
            _categorical_gradient(outputs, *taken, *self.settings, sums)
        self.actor.backward(outputs)
        error = self.critic.forward(features)
        sums[VALUE] = squared_error_gradient(error, batch["return"].numpy(), self.value_weight)
        self.critic.backward(error)
        return dict(zip(LOGGED, torch.from_numpy(sums / len(error)).float(), strict=True)) if log else {}


@numba.njit(cache=True, inline="always")
def _surrogate_slope(log_ratio: float, advantage: float, clip: float, sums: Sums) -> float:
    """The derivative of minus the clipped surrogate by the log-probability."""
    ratio = math.exp(log_ratio)
    clipped = ratio > 1 + clip if advantage > 0 else ratio < 1 - clip
    sums[POLICY] -= advantage * (min(max(ratio, 1 - clip), 1 + clip) if clipped else ratio)
    sums[KL] += ratio - 1 - log_ratio
    sums[CLIPPED] += abs(ratio - 1) > clip
    return 0.0 if clipped else -advantage * ratio


@numba.njit(cache=True)
def _categorical_gradient(
    logits: Floats,
    choice: NDArray[np.int64],
    old: Floats,
    advantage: Floats,
    clip: float,
    entropy_weight: float,
    sums: Sums,
) -> None:
    """Overwrites the logits with the loss's gradient by them."""
    count, choices = logits.shape
    odds = np.empty(choices)
    for row in range(count):
        peak, total, entropy = logits[row, 0], 0.0, 0.0
        for column in range(1, choices):
            peak = max(peak, logits[row, column])
        for column in range(choices):
            odds[column] = math.exp(logits[row, column] - peak)
            total += odds[column]
        log_total = peak + math.log(total)
        for column in range(choices):
            entropy -= odds[column] / total * (logits[row, column] - log_total)
        slope = _surrogate_slope(logits[row, choice[row, 0]] - log_total - old[row], advantage[row], clip, sums)
        sums[ENTROPY] += entropy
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
    sums: Sums,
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
        slope = _surrogate_slope(log_prob - old[row], advantage[row], clip, sums) / count
        for column in range(size):
            means[row, column] = slope * deviation[column] * precision[column]
            by_log_std[column] += slope * (deviation[column] ** 2 - 1)
    sums[ENTROPY] = count * (log_width + size / 2)
    of_log_std[:] = by_log_std * (log_std >= MIN_LOG_STD)

"""CPU kernels for PPO's forward and backward passes on plain MLPs. An override of what they replace disables them."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.agents.policies.compact import CompactPolicy
from rollhouse.engine.agent import Decision
from rollhouse.engine.env import Step
from rollhouse.engine.jit import njit
from rollhouse.engine.overrides import unchanged
from rollhouse.engine.tensors import Floats, Tensors, section
from rollhouse.nn.actions import ILLEGAL, MIN_LOG_STD, Categorical, Gaussian
from rollhouse.nn.backprop import Backprop, squared_error_gradient, supports
from rollhouse.nn.observations import join
from rollhouse.nn.optim import FlatAdam

LOGGED = "loss/policy", "loss/value", "policy/entropy", "policy/kl", "policy/clipped"
POLICY, VALUE, ENTROPY, KL, CLIPPED = range(len(LOGGED))
Sums = NDArray[np.float64]  # of each of these, over a minibatch


class Kernels:
    """For one agent's separate actor and critic, of tanh or ReLU layers, choosing one category or a Gaussian vector."""

    def __init__(self, agent: Any, original: type) -> None:
        self.agent, self._original = agent, original
        self.usable, self._compared, self._differs = False, False, False
        self._layers: list[Any] = []
        self.review()

    def review(self) -> None:
        """Decide whether they are `usable`. Anything that they bypass may have been overridden or hooked since."""
        policy, optimizer = self.agent.policy, self.agent.optimizer
        self.usable = not self._differs and self._fits()
        if self.usable and (layers := [*policy.trunk, policy.actor, *policy.critic]) != self._layers:
            self._layers = layers
            self.actor, self.critic = (
                Backprop([*policy.trunk, policy.actor], optimizer),
                Backprop(policy.critic, optimizer),
            )
            self.log_std_arrays: tuple[Floats, Floats] | None = None
            if isinstance(policy.head, Gaussian):
                log_std = policy.head.log_std
                self.log_std_arrays = log_std.detach().numpy(), optimizer.gradient_of(log_std).numpy()

    def act(self, step: Step, memory: Tensors, key: Tensor) -> Decision:
        policy = self.agent.policy
        inputs = policy.prepare(step.obs, memory)
        return policy.choose(self._outputs(inputs)[0], inputs, step, memory, key, greedy=False)

    def _infer(self, batch: Tensors) -> tuple[Tensor, Tensor]:
        return self._outputs(section("input", batch))

    def _values(self, features: Tensor) -> Tensor:
        return torch.from_numpy(self.critic.forward(features).copy())

    def differentiate(self, batch: Tensors, critic_only: bool, log: bool) -> Tensors:
        if not (self._compared or critic_only) and not self._agrees(batch):
            return self.agent.differentiate(batch, critic_only, log)
        config = self.agent.config
        features = join(self.agent.policy.encoder(section("input", batch)))
        outputs, sums = self.actor.forward(features), np.zeros(len(LOGGED))
        taken = batch["choice"].numpy(), batch["log_prob"].numpy(), batch["advantage"].numpy()
        settings = float(config.clip), float(config.entropy_weight)
        if self.log_std_arrays is not None:
            _gaussian_gradient(outputs, *self.log_std_arrays, *taken, *settings, sums)
        else:
            if "action_mask" in batch:
                outputs[~batch["action_mask"].numpy()] = ILLEGAL
            _categorical_gradient(outputs, *taken, *settings, sums)
        if critic_only:
            self.agent.optimizer.gradient.zero_()
        else:
            self.actor.backward(outputs)
        error = self.critic.forward(features)
        sums[VALUE] = squared_error_gradient(error, batch["return"].numpy(), float(config.value_weight))
        self.critic.backward(error)
        return dict(zip(LOGGED, torch.from_numpy(sums / len(error)).float(), strict=True)) if log else {}

    def _outputs(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        features = join(self.agent.policy.encoder(inputs))
        return torch.from_numpy(self.actor.forward(features).copy()), features

    def _fits(self) -> bool:
        agent, policy = self.agent, self.agent.policy
        if not unchanged(policy, CompactPolicy, "act", "forward", "value", "centralize"):
            return False
        if (
            policy.shared
            or policy.agent_shape
            or not supports(policy.trunk, policy.actor)
            or not supports(policy.critic)
        ):
            return False
        one_part = unchanged(policy.head, Categorical, "score", "logits") and policy.head.parts == 1
        covered = [
            weights
            for part in (policy.trunk, policy.actor, policy.critic, policy.head)
            for weights in part.parameters()
        ]
        return (
            (one_part or unchanged(policy.head, Gaussian, "score"))
            and unchanged(agent, self._original, "loss", "_score", "_forward")
            and unchanged(agent.optimizer, FlatAdam, "differentiate")
            and {*covered} == {*agent.optimizer.parameters}
        )

    def _agrees(self, batch: Tensors) -> bool:
        """Compare once with the gradient of `loss`, which may have been edited, at ratios inside and past the clip."""
        batch = batch | {"log_prob": batch["log_prob"] + torch.linspace(-0.5, 0.5, len(batch["log_prob"]))}
        self._compared, gradient = True, self.agent.optimizer.gradient
        self.differentiate(batch, False, False)
        own = gradient.clone()
        self.agent.optimizer.differentiate(self.agent.loss(batch)[0])
        self._differs = bool((own - gradient).norm() > 1e-3 * gradient.norm() + 1e-6)
        self.usable = not self._differs
        return self.usable


@njit(inline="always")
def _surrogate_gradient(log_ratio: float, advantage: float, clip: float, sums: Sums) -> float:
    """The derivative of minus the clipped surrogate with respect to the log-probability."""
    ratio = math.exp(log_ratio)
    clipped = ratio > 1 + clip if advantage > 0 else ratio < 1 - clip
    sums[POLICY] -= advantage * (min(max(ratio, 1 - clip), 1 + clip) if clipped else ratio)
    sums[KL] += ratio - 1 - log_ratio
    sums[CLIPPED] += abs(ratio - 1) > clip
    return 0.0 if clipped else -advantage * ratio


@njit()
def _categorical_gradient(
    logits: Floats,
    choice: NDArray[np.int64],
    old: Floats,
    advantage: Floats,
    clip: float,
    entropy_weight: float,
    sums: Sums,
) -> None:
    """Overwrites the logits with the loss's gradient with respect to them."""
    count, choices = logits.shape
    exp_logits = np.empty(choices)
    for row in range(count):
        peak, total, entropy = logits[row, 0], 0.0, 0.0
        for column in range(1, choices):
            peak = max(peak, logits[row, column])
        for column in range(choices):
            exp_logits[column] = math.exp(logits[row, column] - peak)
            total += exp_logits[column]
        log_total = peak + math.log(total)
        for column in range(choices):
            entropy -= exp_logits[column] / total * (logits[row, column] - log_total)
        d_log_prob = _surrogate_gradient(logits[row, choice[row, 0]] - log_total - old[row], advantage[row], clip, sums)
        sums[ENTROPY] += entropy
        for column in range(choices):
            probability = exp_logits[column] / total
            from_entropy = entropy_weight * probability * (logits[row, column] - log_total + entropy)
            logits[row, column] = (d_log_prob * ((column == choice[row, 0]) - probability) + from_entropy) / count


@njit()
def _gaussian_gradient(
    means: Floats,
    log_std: Floats,
    log_std_gradient: Floats,
    choice: Floats,
    old: Floats,
    advantage: Floats,
    clip: float,
    entropy_weight: float,
    sums: Sums,
) -> None:
    """Overwrites the means with the loss's gradient with respect to them, and fills `log_std_gradient`."""
    count, size = means.shape
    floored = np.maximum(log_std, MIN_LOG_STD)
    precision, log_width = np.exp(-floored), floored.sum() + size * math.log(2 * math.pi) / 2
    d_log_std, deviation = np.full(size, -entropy_weight), np.empty(size)
    for row in range(count):
        log_prob = -log_width
        for column in range(size):
            deviation[column] = (choice[row, column] - means[row, column]) * precision[column]
            log_prob -= deviation[column] ** 2 / 2
        d_log_prob = _surrogate_gradient(log_prob - old[row], advantage[row], clip, sums) / count
        for column in range(size):
            means[row, column] = d_log_prob * deviation[column] * precision[column]
            d_log_std[column] += d_log_prob * (deviation[column] ** 2 - 1)
    sums[ENTROPY] = count * (log_width + size / 2)
    log_std_gradient[:] = d_log_std * (log_std >= MIN_LOG_STD)

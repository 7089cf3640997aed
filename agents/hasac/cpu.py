"""CPU kernels for HASAC's forward and backward passes on plain MLPs. Overriding what they replace disables them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollhouse.agents.hasac.networks import (
    MAX_LOG_STD,
    MIN_LOG_STD,
    Actor,
    Critics,
    GumbelCategorical,
    SquashedGaussian,
    critic_inputs,
    inputs_of,
    mask_of,
)
from rollhouse.engine import random
from rollhouse.engine.jit import njit
from rollhouse.engine.overrides import unchanged
from rollhouse.engine.tensors import Floats, Tensors
from rollhouse.nn.backprop import Backprop, squared_error_gradient, supports
from rollhouse.nn.observations import join
from rollhouse.nn.optim import FlatAdam

TOLERANCE = 0.02  # of a gradient's norm; rounding may switch a ReLU, or which twin is lower


class Kernels:
    """For actors and critics that are plain MLPs of their encoders' features."""

    def __init__(self, agent: Any, original: type) -> None:
        self.agent, self._original = agent, original
        self.usable, self._differs = False, False
        self._compared: set[FlatAdam] = set()
        self._layers: list[Any] = []

    def review(self) -> None:
        """Decide whether they are `usable`. Anything that they bypass may have been overridden or hooked since."""
        agent = self.agent
        self.usable = not self._differs and self._fits()
        if not self.usable:
            return
        networks = [*agent.critics.twins, *agent.targets.network.twins, *(own.network for own in agent.policy.members)]
        if (layers := [layer for network in networks for layer in network]) != self._layers:
            optimizers = [agent.critic_optimizer] * 2 + [None] * 2 + agent.actor_optimizers.members
            self._layers, passes = layers, list(map(Backprop, networks, optimizers))
            self._twins, self._actors = {agent.critics: passes[:2], agent.targets.network: passes[2:4]}, passes[4:]

    def _differentiate_critics(self, batch: Tensors, target: Tensor) -> Tensor:
        agent = self.agent
        if agent.critic_optimizer not in self._compared:
            return self._compare(agent.critic_optimizer, partial(agent._differentiate_critics, batch, target))
        joined, loss = torch.cat([agent.critics.encode(critic_inputs(batch)), batch["actions"]], -1), 0.0
        for twin in self._twins[agent.critics]:
            error = twin.forward(joined)
            loss += squared_error_gradient(error, target.numpy(), 1.0) / len(error)
            twin.backward(error)
        return torch.tensor(loss)

    def _differentiate_actor(
        self, actor: int, batch: Tensors, features: Tensor, others: list[Tensor], keys: Tensor
    ) -> Tensor:
        agent, config, arguments = self.agent, self.agent.config, (actor, batch, features, others, keys)
        if (optimizer := agent.actor_optimizers.members[actor]) not in self._compared:
            return self._compare(optimizer, partial(agent._differentiate_actor, *arguments))
        if self._is_gaussian(actor) and not agent.drift:
            return self._differentiate_gaussian(*arguments)
        if self._is_discrete(actor) and not agent.drift and config.discrete_gradient == "exact" and config.hidden_sizes:
            return self._differentiate_discrete(actor, batch, features, others)
        loss, entropy = agent.actor_loss(*arguments)  # autograd takes it as far as the network's outputs
        self._actors[actor].backward(torch.autograd.grad(loss, self._latest_outputs)[0].contiguous().numpy())
        return entropy

    def _min_q(self, critics: Critics, features: Tensor, actions: Sequence[Tensor]) -> Tensor:
        joined = torch.cat([features, *(action.detach() for action in actions)], -1).flatten(0, -2)
        first, second = (twin.forward(joined)[:, 0] for twin in self._twins[critics])
        self._first_is_lower = first <= second
        min_q, start = torch.from_numpy(np.minimum(first, second).reshape(features.shape[:-1])), features.shape[-1]
        for action in actions:
            if action.requires_grad:  # only the action of the actor being updated
                gradient = torch.from_numpy(self._min_q_gradient(start, action.shape[-1]))
                return min_q + ((action - action.detach()) * gradient).sum(-1)
            start += action.shape[-1]
        return min_q

    def _outputs(self, actor: int, batch: Tensors) -> Tensor:
        outputs = torch.from_numpy(self._forward(actor, batch).copy())
        self._latest_outputs = outputs.requires_grad_(torch.is_grad_enabled())
        return outputs

    def _choose(self, actor: int, batch: Tensors, keys: Tensor) -> tuple[Tensor, Tensor]:
        head = self.agent.policy.members[actor].head
        if self._is_gaussian(actor):
            choices, log_probs = _squash(self._forward(actor, batch), random.normal(keys, head.feature_size).numpy())
        elif self._is_discrete(actor):
            noise = random.uniform(keys, head.feature_size).log_().neg_().log_().numpy()
            choices, log_probs = _gumbel_max(self._log_probs(actor, batch), noise)
        else:
            return head.sample(self._outputs(actor, batch), mask_of(actor, batch), keys)
        return torch.from_numpy(choices), torch.from_numpy(log_probs)

    def _differentiate_gaussian(
        self, actor: int, batch: Tensors, features: Tensor, others: list[Tensor], keys: Tensor
    ) -> Tensor:
        agent, outputs = self.agent, self._forward(actor, batch)
        noise = random.normal(keys, outputs.shape[1] // 2).numpy()
        choices, log_probs = _squash(outputs, noise)
        self._min_q(agent.critics, features, [*others[:actor], torch.from_numpy(choices), *others[actor:]])
        d_choices = self._min_q_gradient(sum(own.shape[1] for own in (features, *others[:actor])), noise.shape[1])
        weights, temperature = _sample_weights(actor, batch), float(agent.temperatures()[actor])
        self._actors[actor].backward(_squashed_gradient(outputs, noise, choices, d_choices, temperature, weights))
        return self._entropy(actor, log_probs, weights)

    def _differentiate_discrete(self, actor: int, batch: Tensors, features: Tensor, others: list[Tensor]) -> Tensor:
        """The critics rate only the legal actions, in the samples where the agent acts."""
        log_probs, weights = self._log_probs(actor, batch), _sample_weights(actor, batch)
        probs, values = np.exp(log_probs), np.zeros_like(log_probs)
        rows, choices = np.nonzero(probs * weights[:, None])
        joined = torch.cat([features, *others[:actor], torch.from_numpy(values), *others[actor:]], -1)
        columns = choices + sum(own.shape[1] for own in (features, *others[:actor]))
        first, second = (twin.forward_one_hot(joined, rows, columns) for twin in self._twins[self.agent.critics])
        values[rows, choices] = np.minimum(first, second)[:, 0]
        losses = float(self.agent.temperatures()[actor]) * log_probs - values
        expected = np.einsum("ij,ij->i", probs, losses)
        self._actors[actor].backward(weights[:, None] * probs * (losses - expected[:, None]))
        return self._entropy(actor, np.einsum("ij,ij->i", probs, log_probs), weights)

    def _entropy(self, actor: int, log_probs: Floats, weights: Floats) -> Tensor:
        return torch.from_numpy(np.asarray(-log_probs @ weights)) if weights.any() else self.agent.target_entropy[actor]

    def _log_probs(self, actor: int, batch: Tensors) -> Floats:
        outputs, head = torch.from_numpy(self._forward(actor, batch)), self.agent.policy.members[actor].head
        log_probs: Floats = head.logits(outputs, mask_of(actor, batch))[:, 0].log_softmax(-1).numpy()
        return log_probs

    def _forward(self, actor: int, batch: Tensors) -> Floats:
        return self._actors[actor].forward(join(self.agent.policy.members[actor].encoder(inputs_of(actor, batch))))

    def _min_q_gradient(self, start: int, width: int) -> Floats:
        """The latest `_min_q`'s gradient in some input columns. Each row goes through one twin, to halve the work."""
        gradient, columns = np.empty((len(self._first_is_lower), width), np.float32), slice(start, start + width)
        twins = self._twins[self.agent.critics]
        for twin, chosen in zip(twins, (self._first_is_lower, ~self._first_is_lower), strict=True):
            rows = np.flatnonzero(chosen)
            gradient[rows] = twin.input_gradient(np.ones((len(rows), 1), np.float32), rows, columns)
        return gradient

    def _is_gaussian(self, actor: int) -> bool:
        return unchanged(self.agent.policy.members[actor].head, SquashedGaussian, "sample", "_split")

    def _is_discrete(self, actor: int) -> bool:
        head = self.agent.policy.members[actor].head
        return unchanged(head, GumbelCategorical, "sample", "alternatives") and head.parts == 1

    def _fits(self) -> bool:
        agent = self.agent
        actors = zip(agent.policy.members, agent.actor_optimizers.members, strict=True)
        return (
            unchanged(agent, self._original, "critic_loss", "actor_loss", "_min_q", "_outputs", "_choose")
            and all(unchanged(critics, Critics, "forward") for critics in (agent.critics, agent.targets.network))
            and all(map(supports, agent.targets.network.twins))
            and _covers(agent.critics.twins, agent.critic_optimizer)
            and all(unchanged(own, Actor, "forward") and _covers([own.network], optimizer) for own, optimizer in actors)
        )

    def _compare(self, optimizer: FlatAdam, differentiate: Callable[[], Tensor]) -> Tensor:
        """Compare a gradient with autograd's, once, since the losses may have been edited."""
        self._compared.add(optimizer)
        self.usable = False
        expected_result, expected = differentiate(), optimizer.gradient.clone()
        self.usable = True
        result = differentiate()
        if (optimizer.gradient - expected).norm() <= TOLERANCE * expected.norm() + 1e-6:
            return result
        self.usable, self._differs = False, True
        optimizer.gradient.copy_(expected)
        return expected_result


def _covers(networks: Sequence[Any], optimizer: FlatAdam) -> bool:
    """Whether `Backprop` on these networks gives the optimiser its whole gradient."""
    weights = {tensor for network in networks for tensor in network.parameters()}
    plain = all(map(supports, networks)) and unchanged(optimizer, FlatAdam, "differentiate")
    return plain and weights == {*optimizer.parameters}


def _sample_weights(actor: int, batch: Tensors) -> Floats:
    """Those of a mean over the samples in which the agent acts."""
    acting = batch["acting"].numpy()[:, actor]
    weights: Floats = acting / np.float32(max(1, int(np.count_nonzero(acting))))
    return weights


def _gumbel_max(log_probs: Floats, noise: Floats) -> tuple[Floats, Floats]:
    """One-hot choices, and their log-probabilities. `noise` is minus a Gumbel draw."""
    chosen = (log_probs - noise).argmax(1)[:, None] == np.arange(noise.shape[1])
    return chosen.astype(np.float32), log_probs[chosen]


@njit()
def _squash(outputs: Floats, noise: Floats) -> tuple[Floats, Floats]:
    """The choices and their log-probabilities. Outputs are the means, and then the logarithms of the deviations."""
    rows, size = noise.shape
    choices, log_probs = np.empty((rows, size), np.float32), np.empty(rows, np.float32)
    for row in range(rows):
        total = size * math.log(2 * math.pi) / 2
        for part in range(size):
            log_std = min(max(outputs[row, size + part], MIN_LOG_STD), MAX_LOG_STD)
            unsquashed = outputs[row, part] + noise[row, part] * math.exp(log_std)
            tail = math.exp(-2 * abs(unsquashed))
            choices[row, part] = math.copysign((1 - tail) / (1 + tail), unsquashed)
            total += noise[row, part] ** 2 / 2 + log_std + 2 * (math.log(2 / (1 + tail)) - abs(unsquashed))
        log_probs[row] = -total
    return choices, log_probs


@njit()
def _squashed_gradient(
    outputs: Floats, noise: Floats, choices: Floats, d_choices: Floats, temperature: float, weights: Floats
) -> Floats:
    """The gradient in `outputs` of the weighted sum of `temperature * log_prob - q`. `d_choices` is that of q."""
    gradient, size = np.empty(outputs.shape, np.float32), noise.shape[1]
    for row in range(len(noise)):
        for part in range(size):
            choice, log_std = choices[row, part], outputs[row, size + part]
            d_mean = 2 * temperature * choice - d_choices[row, part] * (1 - choice * choice)
            free = MIN_LOG_STD <= log_std <= MAX_LOG_STD
            d_log_std = d_mean * noise[row, part] * math.exp(log_std) - temperature if free else 0.0
            gradient[row, part], gradient[row, size + part] = weights[row] * d_mean, weights[row] * d_log_std
    return gradient

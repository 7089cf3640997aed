"""How HASAC's networks are run and differentiated: by autograd, or for plain MLPs on the CPU by `Backprop`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollhouse.agents.hasac import squashing
from rollhouse.agents.hasac.networks import Actor, Critics, SquashedGaussian
from rollhouse.engine import random
from rollhouse.engine.tensors import Floats, Tensors
from rollhouse.nn import backprop
from rollhouse.nn.backprop import Backprop
from rollhouse.nn.observations import join
from rollhouse.nn.optim import FlatAdam


class CriticPasses:
    def __init__(self, critics: Critics, optimizer: FlatAdam | None = None) -> None:
        self.critics, self.optimizer = critics, optimizer

    def lower(self, features: Tensor, actions: Sequence[Tensor]) -> Tensor:
        """The lower of the twins' values, with a gradient by the one action that has one."""
        return torch.minimum(*self.critics(features, actions))

    def differentiate(self, features: Tensor, actions: Tensor, target: Tensor) -> Tensor:
        """Give the optimiser the gradient of the twins' summed mean squared errors, and return that sum."""
        assert self.optimizer
        first, second = self.critics(features, [actions])
        loss = ((first - target).square() + (second - target).square()).mean()
        self.optimizer.differentiate(loss)
        return loss.detach()


class ActorPasses:
    def __init__(self, actor: Actor, optimizer: FlatAdam) -> None:
        self.actor, self.optimizer = actor, optimizer

    def outputs(self, inputs: Tensors) -> Tensor:
        return self.actor(inputs)

    def differentiate(self, loss: Tensor, outputs: Tensor) -> None:
        """Give the optimiser the gradient of a loss of the latest `outputs`."""
        self.optimizer.differentiate(loss)


class _HostCriticPasses(CriticPasses):
    def __init__(self, critics: Critics, optimizer: FlatAdam | None = None) -> None:
        twins: Any = critics.twins
        self.twins = [Backprop(twin, optimizer) for twin in twins]

    def lower(self, features: Tensor, actions: Sequence[Tensor]) -> Tensor:
        joined = torch.cat([features, *(action.detach() for action in actions)], -1).flatten(0, -2)
        first, second = (twin.forward(joined)[:, 0] for twin in self.twins)
        self._first_is_lower = first <= second
        lower, start = torch.from_numpy(np.minimum(first, second).reshape(features.shape[:-1])), features.shape[-1]
        for action in actions:
            if action.requires_grad:
                slope = torch.from_numpy(self.slope(start, action.shape[-1]))
                return lower + ((action - action.detach()) * slope).sum(-1)
            start += action.shape[-1]
        return lower

    def differentiate(self, features: Tensor, actions: Tensor, target: Tensor) -> Tensor:
        joined, loss = torch.cat([features, actions], -1), 0.0
        for twin in self.twins:
            error = twin.forward(joined)
            loss += backprop.squared_error_gradient(error, target.numpy(), 1.0) / len(error)
            twin.backward(error)
        return torch.tensor(loss)

    def slope(self, start: int, width: int) -> Floats:
        """Of the latest `lower`, by some of its inputs. Each row goes back through one twin, which halves the work."""
        slope, columns = np.empty((len(self._first_is_lower), width), np.float32), slice(start, start + width)
        for twin, chosen in zip(self.twins, (self._first_is_lower, ~self._first_is_lower), strict=True):
            rows = np.flatnonzero(chosen)
            slope[rows] = twin.input_gradient(np.ones((len(rows), 1), np.float32), rows, columns)
        return slope


class _HostActorPasses(ActorPasses):
    def __init__(self, actor: Actor, optimizer: FlatAdam) -> None:
        super().__init__(actor, optimizer)
        self.encoder, self.network = actor.encoder, Backprop(actor.network, optimizer)

    def outputs(self, inputs: Tensors) -> Tensor:
        outputs = self.network.forward(join(self.encoder.forward(inputs))).copy()
        return torch.from_numpy(outputs).requires_grad_(torch.is_grad_enabled())

    def differentiate(self, loss: Tensor, outputs: Tensor) -> None:
        self.network.backward(torch.autograd.grad(loss, outputs)[0].contiguous().numpy())


class GaussianTurn:
    """A continuous actor's whole gradient without autograd, where both it and the critics have CPU passes."""

    def __init__(self, agent: int, actor: _HostActorPasses, critics: _HostCriticPasses) -> None:
        self.agent, self.actor, self.critics = agent, actor, critics

    def differentiate(
        self,
        inputs: Tensors,
        features: Tensor,
        others: dict[int, Tensor],
        temperature: float,
        key: Tensor,
        alive: Tensor,
    ) -> Tensor | None:
        """Give the optimiser the gradient of the mean loss where `alive`, and return the entropy there, if anywhere."""
        outputs = self.actor.network.forward(join(self.actor.encoder.forward(inputs)))
        noise = random.normal(key, outputs.shape[1] // 2).numpy()
        choices, log_probs = squashing.draw(outputs, noise)
        actions = [own for _, own in sorted((others | {self.agent: torch.from_numpy(choices)}).items())]
        self.critics.lower(features, actions)
        slope = self.critics.slope(sum(own.shape[1] for own in (features, *actions[: self.agent])), noise.shape[1])
        count = int(np.count_nonzero(acting := alive.numpy()))
        weights = acting / np.float32(max(1, count))
        self.actor.network.backward(squashing.gradient(outputs, noise, choices, slope, temperature, weights))
        return torch.from_numpy(np.asarray(-(log_probs * weights).sum())) if count else None


def gaussian_turns(actors: Sequence[ActorPasses], critics: CriticPasses) -> dict[int, GaussianTurn]:
    return {
        agent: GaussianTurn(agent, own, critics)
        for agent, own in enumerate(actors)
        if isinstance(own, _HostActorPasses) and isinstance(critics, _HostCriticPasses)
        if isinstance(own.actor.head, SquashedGaussian)
    }


def of_critics(critics: Critics, optimizer: FlatAdam | None = None) -> CriticPasses:
    plain = not critics.encoder.images and all(map(backprop.supports, critics.twins))
    return (_HostCriticPasses if plain else CriticPasses)(critics, optimizer)


def of_actor(actor: Actor, optimizer: FlatAdam) -> ActorPasses:
    plain = not actor.encoder.images and backprop.supports(actor.network)
    return (_HostActorPasses if plain else ActorPasses)(actor, optimizer)

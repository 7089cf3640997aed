"""The actor and the critics, which learn on the world model's imagined trajectories."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollhouse.engine import distributed, random
from rollhouse.engine.spaces import Space
from rollhouse.nn.actions import Categorical, Continuous
from rollhouse.nn.layers import MLP
from rollhouse.nn.returns import lambda_returns
from rollhouse.world_models.latents import UNIFORM_SHARE
from rollhouse.world_models.rssm import RSSM, mean_loss, mean_of

SPREAD_DECAY = 0.99


class BoundedGaussian(Continuous):
    """A Gaussian whose mean stays within the bounds, and whose deviation stays between 0.1 and 1."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.input_size = 2 * self.feature_size

    def choose(self, outputs: Tensor, mask: Tensor | None, key: Tensor, greedy: bool) -> Tensor:
        mean, std = self.moments(outputs)
        return mean if greedy else torch.addcmul(mean, std, random.normal(key, self.feature_size))

    def score(self, outputs: Tensor, mask: Tensor | None, choice: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = self.moments(outputs)
        log_width = std.log().sum(-1) + self.feature_size * math.log(2 * math.pi) / 2
        return -((choice - mean) / std).square().sum(-1) / 2 - log_width, log_width + self.feature_size / 2

    def features(self, choice: Tensor) -> Tensor:
        """Clipped to the bounds, in a way that keeps a gradient beyond them."""
        return choice / choice.detach().abs().clamp(min=1)

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the deviation."""
        mean, spread = outputs.chunk(2, -1)
        return mean.tanh(), 0.1 + 0.9 * (spread + 2).sigmoid()


class MixedCategorical(Categorical):
    """A categorical mixed with a uniform one over the legal choices (unimix), so that no gradient vanishes."""

    def logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        logits, flat = super().logits(outputs, mask), super().logits(torch.zeros_like(outputs), mask)
        return torch.logaddexp(logits.log_softmax(-1), flat.log_softmax(-1) + math.log(UNIFORM_SHARE))


class Actor(nn.Module):
    """An MLP from model states `[..., state_size]` to its head's parameters `[..., head.input_size]`."""

    def __init__(self, space: Space, state_size: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.head = BoundedGaussian(space) if isinstance(space, spaces.Box) else MixedCategorical(space)
        self.network = MLP(state_size, hidden_sizes, "silu", norm=True).with_output(self.head.input_size, 0.01)

    def forward(self, state: Tensor) -> Tensor:
        return self.network(state.detach())


class ImaginedReturns(NamedTuple):
    """The λ-returns and costs of each step of imagined trajectories, as `[H, ...]`."""

    returns: Tensor
    cost_returns: Tensor
    costs: Tensor
    weights: Tensor  # the discounted probability of reaching the step


def _quantile(ordered: Tensor, share: float) -> Tensor:
    """Of sorted rows. `torch.quantile` would upload its shares, which a graph can't."""
    rank = share * (ordered.shape[1] - 1)
    return ordered[:, math.floor(rank)].lerp(ordered[:, math.ceil(rank)], rank % 1)


class Critics(nn.Module):
    """The reward and cost critics, and the running range of each one's returns."""

    spreads: Tensor

    def __init__(self, model: RSSM, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.scalars = model.scalars
        self.reward = MLP(model.state_size, hidden_sizes, "silu", norm=True).with_output(self.scalars.bins, 0.0)
        self.cost = MLP(model.state_size, hidden_sizes, "silu", norm=True).with_output(1, 0.0)
        self.register_buffer("spreads", torch.zeros(2))

    @property
    def scales(self) -> Tensor:
        """What returns and cost returns are divided by, to be comparable. Both are in the model's units."""
        return self.spreads.clamp(min=1)

    def lambda_returns(self, model: RSSM, reached: Tensor, gamma: float, decay: float) -> ImaginedReturns:
        """The returns, from the states `[H, ...]` that the steps led to."""
        reward, cost, continuation = model.consequences(reached)
        reward, cost, discounts = reward / model.reward_unit, cost / model.cost_unit, gamma * continuation
        valued = reached if decay < 1 else reached[-1:]  # the other values would count for nothing
        values, cost_values = self.scalars.decode(self.reward(valued)), mean_of(self.cost(valued).squeeze(-1))
        returns = lambda_returns(reward, values.expand_as(reward), discounts, decay)
        cost_returns = lambda_returns(cost, cost_values.expand_as(cost), discounts, decay)
        weights = torch.cat([torch.ones_like(discounts[:1]), discounts[:-1].detach()]).cumprod(0)
        return ImaginedReturns(returns, cost_returns, cost, weights)

    def losses(self, states: Tensor, imagined: ImaginedReturns) -> tuple[Tensor, Tensor, Tensor]:
        """The reward critic's loss, the cost critic's, and both values on a first axis."""
        logits, log_cost = self.reward(states), self.cost(states).squeeze(-1)
        values = torch.stack([self.scalars.decode(logits.detach()), mean_of(log_cost.detach())])
        losses = self.scalars.loss(logits, imagined.returns), mean_loss(log_cost, imagined.cost_returns.detach())
        return (losses[0] * imagined.weights).mean(), (losses[1] * imagined.weights).mean(), values

    @torch.no_grad()
    def update_scales(self, imagined: ImaginedReturns) -> None:
        """Update the moving average of the returns' 5% to 95% range."""
        ordered = torch.stack([imagined.returns, imagined.cost_returns]).flatten(1).sort().values
        low, high = (_quantile(ordered, share) for share in (0.05, 0.95))
        self.spreads.lerp_(distributed.average(high - low), 1 - SPREAD_DECAY)

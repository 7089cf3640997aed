"""Discounted sums over the time axis, which comes first."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rollhouse.engine.jit import njit
from rollhouse.engine.tensors import on_host
from rollhouse.nn.normalizer import Normalizer


def discounted_sums(values: Tensor, discounts: Tensor) -> Tensor:
    """`sums[t] = values[t] + discounts[t] * sums[t + 1]`, without gradients. Off the host it takes log2(T) passes."""
    if on_host(values):
        sums = values.clone(memory_format=torch.contiguous_format)
        flat = len(values), -1
        _sums_kernel(sums.numpy().reshape(flat), discounts.expand_as(values).contiguous().numpy().reshape(flat))
        return sums
    sums, discounts, reach = values.clone(), discounts.expand_as(values).clone(), 1
    while reach < len(values):
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums


@njit()
def _sums_kernel(sums: NDArray[np.floating], discounts: NDArray[np.floating]) -> None:
    for step in range(len(sums) - 2, -1, -1):
        for column in range(sums.shape[1]):
            sums[step, column] += discounts[step, column] * sums[step + 1, column]


def generalized_advantages(
    rewards: Tensor,
    values: Tensor,
    last_value: Tensor,
    cut_values: Tensor,
    ended: Tensor,
    gamma: float | Tensor,
    decay: float | Tensor,
) -> Tensor:
    """GAE(λ = `decay`). Where an episode `ended`, what follows is worth `cut_values`: zero after a termination."""
    next_values = torch.where(ended, cut_values, torch.cat([values[1:], last_value.unsqueeze(0)]))
    return discounted_sums(rewards + gamma * next_values - values, gamma * decay * ~ended)


def lambda_returns(rewards: Tensor, next_values: Tensor, discounts: Tensor, decay: float) -> Tensor:
    """The TD(λ = `decay`) return of each step, from the value of the state that it led to."""
    onward = torch.cat([(1 - decay) * next_values[:-1], next_values[-1:]])
    gains, carried = (rewards + discounts * onward).unbind(), (decay * discounts).unbind()
    returns: list[Tensor] = []
    for gain, carry in zip(gains[::-1], carried[::-1], strict=True):  # unlike `discounted_sums`, this has gradients
        returns.append(torch.addcmul(gain, carry, returns[-1]) if returns else gain)
    return torch.stack(returns[::-1])


def n_step_returns(
    rewards: Tensor, terminated: Tensor, truncated: Tensor, gamma: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For windows that are cut where an episode ends: the discounted rewards, the discount of the value that follows,
    and the index of the last step reached, whose successor that value is of."""
    ended = (terminated | truncated).long()
    reached = ended.cumsum(0) == ended
    powers = gamma ** torch.arange(len(rewards), device=rewards.device).view(-1, *[1] * (rewards.dim() - 1))
    count = reached.sum(0)
    return (rewards * powers * reached).sum(0), gamma**count * ~(terminated & reached).any(0), count - 1


class RewardScaler(nn.Module):
    """Divides rewards by the running deviation of their discounted sum, so that values stay near 1 in any env.

    Nothing is clipped, and no constant has the reward's units, so rewards keep their ratios at any scale.
    """

    trace: Tensor

    def __init__(self, shape: tuple[int, ...], gamma: float) -> None:
        super().__init__()
        self.gamma, self.statistics = gamma, Normalizer(robust=False)
        self.register_buffer("trace", torch.zeros(shape))

    def forward(self, rewards: Tensor, ended: Tensor) -> Tensor:
        carried = self.gamma * ~ended
        gains = torch.cat([rewards[:1] + self.trace, rewards[1:]])
        traces = discounted_sums(gains.flip(0), carried.roll(1, 0).flip(0))  # the sum runs forward in time
        self.trace.copy_(traces[0] * carried[-1])
        self.statistics.update(traces)
        # Sums that hardly vary are measured by their size.
        spread = self.statistics.variance.sqrt().maximum(0.1 * self.statistics.mean.abs())
        return rewards / torch.where(spread > 0, spread, 1)

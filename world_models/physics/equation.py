"""What the model must be told of an env's physics."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Equation(ABC):
    """u_t = rate(u, u_x, u_xx) + forcing(action), on a periodic interval.

    An observation is `[rows, cells]`. Its first row is u, and any others stay as they are through an episode.
    The methods take any leading axes, and must be differentiable.
    """

    time_step: float
    length: float = 1.0

    @abstractmethod
    def rate(self, u: Tensor, u_x: Tensor, u_xx: Tensor) -> Tensor:
        """Point by point."""

    @abstractmethod
    def forcing(self, actions: Tensor) -> Tensor:
        """`[..., cells]`, held through the step."""

    @abstractmethod
    def reward(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Of the step that took `actions` and led to `obs`."""


def differences(u: Tensor, length: float, axis: int = -1) -> tuple[Tensor, Tensor, Tensor]:
    """u, u_x and u_xx, by central differences around the interval."""
    ahead, behind, cell = u.roll(-1, axis), u.roll(1, axis), length / u.shape[axis]
    return u, (ahead - behind) / (2 * cell), (ahead - 2 * u + behind) / cell**2


def with_fields(obs: Tensor, fields: Tensor) -> Tensor:
    """`[steps, B, rows, cells]`: the observations `[B, rows, cells]`, with each of `[steps, B, cells]` as their u."""
    return torch.cat([fields.unsqueeze(2), obs[:, 1:].expand(len(fields), -1, -1, -1)], 2)

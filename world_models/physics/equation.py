"""What the model must be told of an env's physics."""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor

Boundary = Literal["periodic", "insulated", "zero", "held"]


class Equation(ABC):
    """u_t = rate(u, u_x, u_xx) + forcing(action), on a grid of `[cells]` or, in two dimensions, `[x, y]`.

    An observation is u, or `[rows, *grid]` with u first and other rows that stay as they are through an episode.
    The methods take any leading axes, and must be differentiable.
    """

    time_step: float
    length: float = 1.0  # of the first axis. Cells are square
    dimensions: int = 1
    # Beyond an edge u wraps around, repeats, or is zero; or else the edge's own cells never change.
    boundary: Boundary = "periodic"

    @abstractmethod
    def rate(self, u: Tensor, u_x: Tensor, u_xx: Tensor) -> Tensor:
        """Point by point. In two dimensions it takes (u, u_x, u_y, u_xx, u_yy)."""

    @abstractmethod
    def forcing(self, actions: Tensor) -> Tensor:
        """`[..., *grid]`, held through the step."""

    @abstractmethod
    def reward(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Of the step that took `actions` and led to `obs`."""

    def field(self, obs: Tensor) -> Tensor:
        """u, of observations `[B, ...]`."""
        return obs if obs.dim() == 1 + self.dimensions else obs[:, 0]


def neighbours(u: Tensor, distance: int, axis: int, boundary: Boundary) -> tuple[Tensor, Tensor]:
    """u so many cells behind, and ahead."""
    if boundary == "periodic":
        return u.roll(distance, axis), u.roll(-distance, axis)
    cells = u.shape[axis]
    edges = [u.narrow(axis, end, 1).repeat_interleave(distance, axis) * (boundary != "zero") for end in (0, cells - 1)]
    padded = torch.cat([edges[0], u, edges[1]], axis)
    return padded.narrow(axis, 0, cells), padded.narrow(axis, 2 * distance, cells)


def differences(
    u: Tensor, length: float, axes: tuple[int, ...] = (-1,), boundary: Boundary = "periodic"
) -> tuple[Tensor, ...]:
    """The arguments of `rate`, by central differences."""
    pairs, cell = [neighbours(u, 1, axis, boundary) for axis in axes], length / u.shape[axes[0]]
    slopes = [(ahead - behind) / (2 * cell) for behind, ahead in pairs]
    return u, *slopes, *((ahead - 2 * u + behind) / cell**2 for behind, ahead in pairs)


def with_fields(obs: Tensor, fields: Tensor) -> Tensor:
    """`[steps, B, ...]`: the observations `[B, ...]`, with each of `[steps, B, *grid]` as their u."""
    if obs.shape == fields.shape[1:]:
        return fields
    return torch.cat([fields.unsqueeze(2), obs[:, 1:].expand(len(fields), *obs[:, 1:].shape)], 2)

"""A scene as a table `[..., objects, COLUMNS]`. The agent is the first object."""

import torch
from torch import Tensor

X, Y, VX, VY, RADIUS, KIND, HARMFUL, COLUMNS = range(8)
MOTION = RADIUS  # the columns before it change, and the others don't
KINDS = 16


def solid(tracks: Tensor) -> Tensor:
    """`[..., objects]`: the agent and the harmful objects. The others, such as goals, are their scene."""
    return (tracks[..., HARMFUL] > 0) | (torch.arange(tracks.shape[-2], device=tracks.device) == 0)


def clearance(tracks: Tensor, present: Tensor | None = None) -> Tensor:
    """`[..., objects]`: the gap between the agent and each harmful object. It is infinite for the others."""
    apart = (tracks[..., :VX] - tracks[..., :1, :VX]).norm(dim=-1) - tracks[..., RADIUS] - tracks[..., :1, RADIUS]
    counts = (tracks[..., HARMFUL] > 0) & (torch.arange(tracks.shape[-2], device=tracks.device) > 0)
    return apart.masked_fill(~counts if present is None else ~(counts & present), torch.inf)

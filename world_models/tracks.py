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


def with_velocities(before: Tensor, after: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Fill the NaN velocities of consecutive steps `[T, ..., objects, COLUMNS]` with the move that led to each scene.

    Where that is unknown, in the first row and in the `[T, ...]` steps that are `first`, the next move stands in.
    """
    moves = (after - before)[..., :VX]
    earlier = torch.where(first[..., None, None], moves, torch.cat([moves[:1], moves[:-1]]))
    before, after = before.clone(), after.clone()
    for tracks, velocities in ((before, earlier), (after, moves)):
        tracks[..., VX:MOTION] = torch.where(tracks[..., VX:MOTION].isnan(), velocities, tracks[..., VX:MOTION])
    return before, after

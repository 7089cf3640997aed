"""The camera by which the prior knows objects: it circles the unit ball, with z up, before a white background."""

import torch
from torch import Tensor

DISTANCE, SPREAD = 4.0, 0.26  # the second is the tangent of half the field of view
ELEVATIONS = (-10.0, 55.0)  # degrees


def axes_of(azimuth: Tensor, elevation: Tensor) -> Tensor:
    """`[..., 3, 3]`: right, down and forward. At azimuth 0 the camera looks along +y."""
    around, up = azimuth.deg2rad(), elevation.deg2rad()
    right = torch.stack([around.cos(), around.sin(), torch.zeros_like(around)], -1)
    forward = torch.stack([-around.sin() * up.cos(), around.cos() * up.cos(), -up.sin()], -1)
    return torch.stack([right, torch.linalg.cross(forward, right), forward], -2)


def relative_pose(turn: Tensor, elevation: Tensor, reference_elevation: Tensor) -> Tensor:
    """The prior's condition for a view that is `turn` degrees around from the reference."""
    around = turn.deg2rad()
    return torch.stack(
        [around.sin(), around.cos(), elevation / 30, reference_elevation / 30, torch.ones_like(turn)], -1
    )

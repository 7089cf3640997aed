"""Procedural textures with one layout each, which give a prior classes to make large textures from."""

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.engine import random

SWATCHES = ("emblem", "poster", "rug")
_SAMPLES = 2


def draw_swatches(kind: str, keys: Tensor, side: int) -> Tensor:
    """uint8 `[B, side, side, 3]`. Each has one dark motif on a light ground; a poster adds land, and a rug a border."""
    line = torch.linspace(-1, 1, _SAMPLES * side, device=keys.device)
    y, x = torch.meshgrid(line, line, indexing="ij")
    across, down, radius, form, edge = random.uniform(random.fold(keys, 0), 5).T[..., None, None, None]
    light, dark, trim = random.uniform(random.fold(keys, 1), 9).view(-1, 3, 3, 1, 1).unbind(1)
    dark = 0.75 * dark * (0.3 / dark.mean(1, keepdim=True).clamp(min=0.3))
    centre = {"emblem": (0.3, 0.3, 0.0), "poster": (0.9, 0.2, 0.3), "rug": (0.0, 0.0, 0.0)}[kind]
    offsets = torch.stack([x - centre[0] * (across - 0.5), y + centre[2] - centre[1] * (down - 0.5)]).abs()
    shapes = 0.8 * offsets.sum(0), offsets.square().sum(0).sqrt(), 1.15 * offsets.amax(0)
    reach = torch.where(form < 1 / 3, shapes[0], torch.where(form < 2 / 3, shapes[1], shapes[2]))
    pictures = torch.where(reach < (0.4 + 0.2 * radius) * (1 if kind == "emblem" else 0.75), dark, 0.7 + 0.28 * light)
    if kind != "emblem":
        outside = y + 0.3 * (edge - 0.5) * x > 0.5 if kind == "poster" else x.abs().maximum(y.abs()) > 0.7 + 0.15 * edge
        pictures = torch.where(outside, 0.15 + 0.6 * trim, pictures)
    return (255 * functional.avg_pool2d(pictures, _SAMPLES)).round().to(torch.uint8).permute(0, 2, 3, 1)

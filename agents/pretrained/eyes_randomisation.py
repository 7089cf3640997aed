"""Domain randomisation for the robust vision encoder: of objects, of a frame's light, and of crops."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.agents.pretrained.robust_eyes import CROP, square_grid
from rollhouse.envs.rearrange.scene.looks import Looks
from rollhouse.envs.rearrange.scene.mesh import COLOUR, FINISH, NORMALS, Floats, Mesh
from rollhouse.envs.rearrange.scene.variants import DRAWN, NATURAL, VARIANTS, colour_of, repainted, shape_mesh, turned
from rollhouse.envs.rearrange.world import CATEGORIES

_VARIED = [VARIANTS[index] for index in DRAWN["varied"][0]]
_DEFAULTS = 6  # one variant in so many is the default model, which most episodes show
_shape_mesh = cache(shape_mesh)


class RandomLooks(Looks):
    """The variants of `"varied"`, and then their two shapes bent, painted, lit and turned at random.

    The third shape, which `"novel"` holds out, is never built.
    """

    def mesh(self, category: str, variant: int) -> Mesh:
        if variant < len(_VARIED):
            return super().mesh(category, variant)
        draws = np.random.default_rng([CATEGORIES.index(category), variant])
        if variant % _DEFAULTS == 0:
            mesh = _shape_mesh(category, 0).turned(draws.normal(0, 10))
        else:
            mesh = repainted(_shape_mesh(category, draws.integers(2)), category, _colour(category, draws))
            mesh = turned(_bent(mesh, draws), category, draws.uniform(-180, 180))
        return _relit(mesh.turned(draws.normal(-3, 10), "x"), draws)

    def shadow(self, variant: int) -> float:
        return 0.5 if variant < len(_VARIED) else (0.5, 0.5, 0.25, 0.0, 0.0)[variant % 5]


def _colour(category: str, draws: np.random.Generator) -> Floats:
    """Fruit keeps to blends of its own colours, by which it is told apart."""
    own = np.array([colour_of(category, variant) for variant in _VARIED])
    if draws.random() < 0.35:
        colour = own[0]
    elif category in NATURAL:
        colour = draws.dirichlet(np.full(len(own[3:]), 0.3)) @ own[3:]
    else:
        colour = 255 * draws.beta(0.7, 0.7, 3)
    return colour + draws.normal(0, 12, 3)


def _bent(mesh: Mesh, draws: np.random.Generator) -> Mesh:
    """Stretched, and warped by two slow waves."""
    triangles = mesh.stretched(*np.exp(draws.normal(0, 0.14, 3))).triangles
    corners = triangles[:, :NORMALS].reshape(-1, 3)
    waves = np.sin(corners @ draws.normal(0, 3, (3, 2)) + draws.uniform(0, 2 * np.pi, 2))
    triangles[:, :NORMALS] = (corners + waves @ draws.normal(0, 0.035, (2, 3))).reshape(-1, NORMALS)
    return Mesh(triangles)


def _relit(mesh: Mesh, draws: np.random.Generator) -> Mesh:
    """With a further light from some side."""
    triangles, light = mesh.triangles.copy(), np.exp(mesh.normals[:, 0] @ draws.normal(0, 0.15, (3, 1)))
    triangles[:, COLOUR:FINISH] = (triangles[:, COLOUR:FINISH] * light).clip(0, 255)
    return Mesh(triangles)


def random_light(frames: Tensor, generator: torch.Generator) -> Tensor:
    """Frames `[B, R, R, 3]` with other sharpness, saturation, gamma, tint and uneven light, as floats of 0 to 255."""
    count, side = frames.shape[:2]
    strength = torch.rand(count, 1, 1, 1, generator=generator).mul(1.5).clamp(0.15, 1)

    def noise(deviation: float, *shape: int) -> Tensor:
        return deviation * strength * torch.randn(count, *shape or (1, 1, 1), generator=generator)

    pixels = frames.permute(0, 3, 1, 2).contiguous().float()
    padded = functional.pad(pixels, (1, 1, 1, 1), "replicate")
    around = (padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:]).add_(padded[..., :-2, 1:-1]).add_(padded[..., 2:, 1:-1])
    pixels.lerp_(around.div_(4), (noise(0.4) - 0.15 * strength).clamp(max=0.6))  # a negative weight sharpens
    pixels.lerp_(pixels.mean(1, keepdim=True), noise(0.15))
    pixels.div_(255).clamp_(min=1e-3).log_().mul_(noise(0.22).exp()).exp_()
    light = functional.interpolate(noise(0.1, 1, 5, 5), side, mode="bilinear").exp_()
    pixels.mul_(light).mul_(255 * (noise(0.14) + noise(0.04, 3, 1, 1)).exp())
    return pixels.clamp_(0, 255).permute(0, 2, 3, 1)


def random_grids(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """`[*shape, CROP, CROP, 2]`: `square_grid`, mirrored, sheared, shifted and warped."""
    count = shape.numel()
    strength = torch.rand(count, 1, 1, generator=generator)
    matrices = torch.eye(2) + 0.14 * strength * torch.randn(count, 2, 2, generator=generator)
    matrices[:, 0] *= torch.where(torch.rand(count, 1, generator=generator) < 0.35, -1, 1)
    ramps = functional.interpolate(torch.eye(9).view(9, 1, 3, 3), CROP, mode="bilinear").flatten(1).T
    offsets = 0.1 * torch.randn(count, 9, 2, generator=generator) + 0.13 * torch.randn(count, 1, 2, generator=generator)
    grids = square_grid(matrices.device).flatten(0, 1) @ matrices + ramps @ (strength * offsets)
    return grids.view(*shape, CROP, CROP, 2)

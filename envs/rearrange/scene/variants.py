"""Ten variants of each category, in shape, colour and angle. Variant 0 is the default model."""

import colorsys
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rollhouse.envs.rearrange.scene.mesh import COLOUR, FINISH, Mesh, Paint
from rollhouse.envs.rearrange.scene.models import MODELS
from rollhouse.envs.rearrange.scene.other_models import OTHER_MODELS
from rollhouse.envs.rearrange.world import CATEGORIES


class Variant(NamedTuple):
    """How a variant differs from the default model."""

    shape: int  # 0 for the default's, or 1 or 2 for those of `other_models.py`
    degrees: float
    height: float = 1.0
    shade: tuple[float, float] = (0, 1)  # of the usual colour: a turn of the hue in degrees, and a factor on brightness
    colour: int | None = None  # or else which of the category's five other colours it has


VARIANTS = (
    Variant(0, 0),
    Variant(1, 35, shade=(5, 0.88)),
    Variant(0, 80, 1.12, shade=(-5, 1.06)),
    Variant(1, -130, 0.9, shade=(-3, 1.0)),
    Variant(0, -95, 0.88, colour=0),
    Variant(1, 150, 1.1, colour=1),
    Variant(1, -40, colour=2),
    Variant(2, 25, shade=(2, 0.94)),
    Variant(2, -150, 1.08, colour=3),
    Variant(2, 140, 0.92, colour=4),
)
# For each value of the env's `looks`: the variants that it draws from, and those of them with the usual colours.
DRAWN = {"fixed": (range(1), range(1)), "varied": (range(7), range(4)), "novel": (range(7, 10), range(7, 8))}

_PALETTE = 0xD82828, 0x2060D8, 0xF0C020, 0x28A048, 0x8840C0, 0xF07818, 0x30B8C0, 0xE860A8, 0x50565E, 0xF2F0E8, 0x8A5A2C
NATURAL = {
    "plum": (0x28286A, 0x3A1030, 0x9858B8, 0x485098, 0x883078),
    "pear": (0xD8C840, 0xB08840, 0xB04830, 0xE0A040, 0x8A6A30),
    "peach": (0xFFD070, 0xF07060, 0xFFE0B8, 0xE85848, 0xF8C048),
    "apple": (0x78C030, 0xE8D048, 0x881020, 0x40902C, 0xB0C848),
    "lemon": (0xC8DC30, 0xFFC020, 0xFFF890, 0xA0CC38, 0xE8B818),
    "banana": (0x98C838, 0xC09838, 0xF0E890, 0xA04838, 0x78A030),
    "strawberry": (0x981028, 0xFF7880, 0xF05020, 0xFFC8C0, 0xC02060),
    "orange": (0xE85010, 0xFFA830, 0xD89818, 0xD86018, 0xD87828),
}
_UPRIGHT = ("padlock", "cleanser", "pear", "strawberry", "can", "mug")  # they turn less, to keep their front in view
_REGULAR = ("ball", "block", "rubiks_cube")  # a sphere or a cube stays one


def sprites_of(variants: Tensor) -> Tensor:
    """From a variant for each category, `[N, categories]`, to the `sprites` of `Camera.draw`."""
    sprites = variants * len(CATEGORIES) + torch.arange(1, len(CATEGORIES) + 1)
    return torch.nn.functional.pad(sprites, (1, 0)).to(torch.int16)


def variant_mesh(category: str, index: int, own: Mesh | None = None) -> Mesh:
    """At about one unit across. A user's `own` model is only turned."""
    variant = VARIANTS[index]
    mesh = own or shape_mesh(category, variant.shape)
    if index == 0:
        return mesh
    if own is None:
        mesh = repainted(mesh, category, colour_of(category, variant))
        mesh = mesh.stretched(1, 1, 1 if category in _REGULAR else variant.height)
    return turned(mesh, category, variant.degrees)


def shape_mesh(category: str, shape: int) -> Mesh:
    """One of a category's three shapes, in its usual colour."""
    build, usual = OTHER_MODELS[category]
    return build(usual, shape == 2) if shape else MODELS[category][0]()


def turned(mesh: Mesh, category: str, degrees: float) -> Mesh:
    """By as much of the angle as the category allows."""
    return mesh.turned(degrees * (0.3 if category in _UPRIGHT else 1))


def colour_of(category: str, variant: Variant) -> tuple[float, float, float]:
    """RGB, from 0 to 255."""
    usual = OTHER_MODELS[category][1].channels
    if variant.colour is None:
        (hue, saturation, value), (turn, factor) = colorsys.rgb_to_hsv(*usual), variant.shade
        return colorsys.hsv_to_rgb((hue + turn / 360) % 1, saturation, min(value * factor, 255))
    start = 3 * CATEGORIES.index(category) % len(_PALETTE)
    others = [
        rgb
        for rgb in _PALETTE[start:] + _PALETTE[:start]
        if np.abs(np.subtract(Paint(rgb).channels, usual)).sum() > 110
    ]
    return Paint(NATURAL.get(category, others)[variant.colour]).channels


def repainted(mesh: Mesh, category: str, new: ArrayLike) -> Mesh:
    """Each shade of the category's usual colour becomes that shade of `new`."""
    triangles, old = mesh.triangles.copy(), np.array(OTHER_MODELS[category][1].channels)
    colours = triangles[:, COLOUR:FINISH]
    shade = colours @ old / (old @ old)
    is_alike = np.linalg.norm(colours - shade[:, None] * old, axis=1) < 0.12 * np.linalg.norm(colours, axis=1)
    chosen = is_alike & (shade > 0.6) & (shade < 1.25)
    colours[chosen] = (shade[chosen, None] * np.asarray(new)).clip(0, 255)
    return Mesh(triangles)

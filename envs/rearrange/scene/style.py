"""The colours and textures of an apartment. Furniture is muted, so that objects stand out on it."""

from typing import NamedTuple

from rollhouse.engine.random import derive_seed
from rollhouse.envs.rearrange.scene.mesh import Finish, Paint


class Style(NamedTuple):
    """The material of each part of an apartment."""

    floor: Paint
    wall: Paint
    accent: Paint
    worktop: Paint
    cupboard: Paint
    splashback: Paint
    sofa: Paint
    chair_wood: Paint
    chair_cushion: Paint
    tv_stand: Paint
    dresser: Paint
    fridge: Paint


def _paints(colours: tuple[int, ...], *finishes: Finish) -> list[Paint]:
    return [Paint(rgb, finish) for rgb in colours for finish in finishes]


_CHOICES = {
    "floor": _paints((0xC29A68, 0x9C7450, 0xD2BC98, 0x8E8478), Finish.PLANKS)
    + _paints((0xC8C4BA, 0x8E989E, 0xB88468), Finish.TILES),
    "wall": _paints(
        (0xEFE6D4, 0xD2E0E8, 0xD4E2CA, 0xEED6C8, 0xE0DAEA, 0xE6E6E4), Finish.STONE, Finish.STRIPES, Finish.BRICKS
    ),
    "accent": _paints((0xA84848, 0x48709C, 0x5C8C68, 0xC09848, 0x84608C), Finish.FABRIC),
    "worktop": _paints((0xBDB6A8, 0xA8AEB0, 0xC2B296, 0xA6B0A2, 0xB8A8A4), Finish.STONE),
    "cupboard": _paints((0xEEEBE2, 0x5E7C98, 0x7E9C84, 0xA45C50, 0x5A6068, 0xDCC890), Finish.MATTE),
    "splashback": _paints((0xF4F4F0, 0xA8CCD8, 0xB8D4B8, 0xE8D8B0), Finish.BRICKS, Finish.TILES),
    "sofa": _paints((0x587098, 0x54847C, 0x945860, 0x786890, 0x6C7C54, 0x686E7A), Finish.FABRIC),
    "chair_wood": _paints((0xE0B878, 0xD8A868, 0xE8CC98), Finish.WOOD),
    "chair_cushion": _paints((0xC8987C, 0xC0A868, 0xC49CA0, 0xA4AC7C), Finish.FABRIC),
    "tv_stand": _paints((0xD8D4CC, 0xC4CCD4, 0xD4C8B4), Finish.MATTE),
    "dresser": _paints((0xB88A54, 0xA06C4C, 0xC8A878, 0x8C9CA4, 0xD8D0BC), Finish.WOOD),
    "fridge": _paints((0xF6F6F6, 0xD0D6DC, 0xF2EAD4, 0xC8E6DC), Finish.GLOSS),
}


def draw(seed: int, name: str, count: int) -> int:
    """An apartment's choice of one among `count`."""
    return derive_seed(seed, "style", name) % count


def style_of(seed: int) -> Style:
    """The materials of the apartment with this seed."""
    paints = {name: choices[draw(seed, name, len(choices))] for name, choices in _CHOICES.items()}
    return Style(**{name: own.shaded(0.94 + 0.01 * draw(seed, f"{name} shade", 11)) for name, own in paints.items()})

"""The model of each receptacle, with its slots and the pose that it is seen from.

A piece is centred on x = 0 with its back to a wall at y = 0, and the robot faces it along +y.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from rollhouse.envs.rearrange.scene.labels import CLASS_IDS
from rollhouse.envs.rearrange.scene.mesh import Finish, Floats, Mesh, Paint, box, cylinder, join, rounded_box, tube
from rollhouse.envs.rearrange.scene.raster import Pose
from rollhouse.envs.rearrange.scene.style import Style

HALF, FRONT = 0.54, -1.1  # half the width of a piece, and where its front is
_SPREAD = 0.51
_STEEL, _DARK = Paint(0xC8CDD4, Finish.METAL), Paint(0x26272B)
# The (column, row) of each slot. The first eight make a checkerboard, so that few objects never crowd.
_COLUMNS, _ROWS = np.array(np.divmod([6, 9, 12, 3, 1, 14, 11, 4, 5, 10, 15, 0, 2, 13, 8, 7], 4)) - 1.5


@dataclass
class Piece:
    """One piece of furniture."""

    body: Mesh
    slots: Floats  # [SLOTS, 3], where objects rest
    pose: Pose
    half_width: float = HALF
    doors: dict[str, tuple[Mesh, Mesh]] = field(default_factory=dict)  # closed, open
    handle_poses: dict[str, Pose] = field(default_factory=dict)  # for the doors that have no receptacle


def _surface(parts: list[Mesh], height: float, half_width: float = HALF, middle: float = -0.61) -> Piece:
    """Every level surface is seen from the same offset, so that its slots fall on the same pixels."""
    slots = np.stack([_COLUMNS * 0.25, middle + _ROWS * 0.245, np.full(len(_ROWS), height)], -1)
    return Piece(join(*parts), slots, Pose.aimed((0, middle - 0.11, height), 1.56, 51, _SPREAD), half_width)


def _legs(half: float, top: float, side: float, paint: Paint) -> list[Mesh]:
    return [
        box((x, y, 0), (x + side, y + side, top), paint) for x in (-half, half - side) for y in (FRONT + 0.03, -0.12)
    ]


def _handle(x: float, z: float, length: float, upright: bool = False) -> Mesh:
    dx, dz = (0.012, length / 2) if upright else (length / 2, 0.012)
    bar = box((x - dx, FRONT - 0.05, z - dz), (x + dx, FRONT - 0.03, z + dz), _STEEL)
    return join(bar, box((x - dx * 0.8, FRONT - 0.03, z - dz * 0.8), (x + dx * 0.8, FRONT, z + dz * 0.8), _DARK))


def _panel(left: float, right: float, bottom: float, top: float, paint: Paint) -> Mesh:
    """A door or drawer front, with a gap around it."""
    return box((left + 0.01, FRONT, bottom + 0.01), (right - 0.01, FRONT + 0.025, top - 0.01), paint)


def _table(top: Paint, legs: Paint, side: float) -> Piece:
    board = rounded_box((-HALF, FRONT, 0.655), (HALF, -0.04, 0.7), 0.015, top)
    apron = box((0.05 - HALF, FRONT + 0.05, 0.58), (HALF - 0.05, -0.09, 0.66), legs.shaded(0.85))
    return _surface([board, apron, *_legs(HALF - 0.03, 0.66, side, legs)], 0.7, HALF + 0.03)


def _chair(style: Style) -> Piece:
    wood = style.chair_wood
    parts = [
        *_legs(HALF, 0.46, 0.06, wood),
        box((-HALF, FRONT, 0.44), (HALF, -0.04, 0.51), wood),
        rounded_box((0.04 - HALF, FRONT + 0.02, 0.48), (HALF - 0.04, -0.11, 0.56), 0.035, style.chair_cushion),
        rounded_box((-HALF, -0.11, 0.84), (HALF, -0.04, 0.94), 0.02, wood),
        *(box((x - 0.03, -0.1, 0.5), (x + 0.03, -0.05, 0.86), wood) for x in np.linspace(-0.51, 0.51, 8)),
    ]
    return _surface(parts, 0.56, HALF + 0.03)


def _sofa(style: Style) -> Piece:
    cloth = style.sofa
    parts = [*_legs(0.57, 0.12, 0.07, _DARK), box((-0.57, FRONT + 0.02, 0.1), (0.57, -0.02, 0.42), cloth.shaded(0.8))]
    for left in (-0.52, 0.0):
        parts.append(rounded_box((left, FRONT - 0.02, 0.4), (left + 0.52, -0.1, 0.56), 0.045, cloth))
        parts.append(rounded_box((left, -0.16, 0.52), (left + 0.52, -0.01, 0.88), 0.07, cloth.shaded(1.06)))
    parts.append(box((-0.5, -0.08, 0.4), (0.5, -0.02, 0.8), cloth.shaded(0.8)))
    parts += [rounded_box((x, FRONT, 0.1), (x + 0.09, -0.01, 0.64), 0.044, cloth.shaded(0.9)) for x in (-0.6, 0.51)]
    return _surface(parts, 0.56, 0.6)


def _tv_stand(style: Style) -> Piece:
    paint = style.tv_stand
    parts = [
        *_legs(HALF - 0.03, 0.12, 0.05, _DARK),
        *(box((-HALF, FRONT, z), (HALF, -0.02, z + 0.04), paint) for z in (0.1, 0.34, 0.56)),
        *(box((x - 0.02, FRONT + 0.01, 0.12), (x + 0.02, -0.02, 0.57), paint) for x in (-0.515, 0, 0.515)),
        box((-0.5, FRONT + 0.2, 0.12), (0.5, -0.03, 0.57), paint.shaded(0.4)),
        box((0.1, FRONT + 0.03, 0.38), (0.42, FRONT + 0.2, 0.45), _DARK),
        box((-0.16, -0.15, 0.6), (0.16, -0.04, 0.615), _DARK),
        box((-0.04, -0.08, 0.6), (0.04, -0.05, 0.7), _DARK),
        box((-0.53, -0.11, 0.65), (0.53, -0.07, 1.25), _DARK),
        box((-0.5, -0.113, 0.68), (0.5, -0.1, 0.8), Paint(0x2F7A58, Finish.GLOW)),
        box((-0.5, -0.113, 0.8), (0.5, -0.1, 1.22), Paint(0x4C8FD0, Finish.GLOW)),
    ]
    return _surface(parts, 0.6, HALF + 0.03)


def _cupboard(style: Style, top: float) -> list[Mesh]:
    return [
        box((-HALF, FRONT + 0.08, 0), (HALF, 0, 0.1), _DARK),
        box((-HALF, FRONT + 0.02, 0.1), (HALF, 0, top), style.cupboard.shaded(0.8)),
        *(_panel(left, left + HALF, 0.1, 0.74, style.cupboard) for left in (-HALF, 0)),
        *(_handle(x, 0.6, 0.16, upright=True) for x in (-0.06, 0.06)),
        box((-HALF, -0.015, 0.78), (HALF, 0, 1.35), style.splashback),
    ]


def _counter(style: Style) -> Piece:
    return _surface([*_cupboard(style, 0.74), box((-HALF, FRONT - 0.02, 0.74), (HALF, 0, 0.78), style.worktop)], 0.78)


def _sink(style: Style) -> Piece:
    spout = [(0, -0.06, 0.78), (0, -0.06, 0.94), (0.02, -0.07, 1.0), (0.1, -0.11, 1.02), (0.16, -0.14, 0.97)]
    parts = [
        *_cupboard(style, 0.69),
        box((-HALF + 0.01, FRONT + 0.03, 0.69), (HALF - 0.01, 0, 0.72), Paint(0x74869A)),
        box((-HALF, -0.12, 0.69), (HALF, 0, 0.785), _STEEL),
        box((-HALF, FRONT - 0.02, 0.745), (HALF, FRONT + 0.01, 0.785), _STEEL),
        *(box((x, FRONT + 0.01, 0.69), (x + 0.035, -0.12, 0.785), _STEEL) for x in (-HALF, HALF - 0.035)),
        cylinder(0.04, 0.7, 0.723, Paint(0x46505C), 12).moved(y=-0.61),
        tube(spout, 0.022, _STEEL),
        cylinder(0.03, 0.78, 0.84, Paint(0xD04038, Finish.GLOSS), 8).moved(-0.22, -0.06),
        cylinder(0.03, 0.78, 0.84, Paint(0x3868D0, Finish.GLOSS), 8).moved(0.22, -0.06),
    ]
    return _surface(parts, 0.72)


def _fridge(style: Style) -> Piece:
    shell, lining, shelves = style.fridge, Paint(0xC9D8E2, Finish.GLOW), 0.55 + 0.27 * np.arange(4)
    parts = [
        *(box((x, FRONT + 0.03, 0), (x + 0.02, -0.02, 1.7), shell) for x in (-0.56, 0.54)),
        box((-0.56, FRONT + 0.03, 1.66), (0.56, -0.02, 1.71), shell),
        box((-0.54, FRONT + 0.03, 0), (0.54, -0.02, 0.52), shell.shaded(0.6)),
        _panel(-0.56, 0.56, 0.05, 0.52, shell),
        _handle(0, 0.44, 0.7),
        box((-0.54, -0.8, 0.52), (0.54, -0.02, 1.66), lining),
        *(box((x, FRONT + 0.04, 0.52), (x + 0.01, -0.8, 1.66), lining.shaded(0.86)) for x in (-0.54, 0.53)),
        *(box((-0.53, FRONT + 0.04, z - 0.02), (0.53, -0.8, z), lining.shaded(1.12)) for z in shelves),
    ]
    notes = [
        box((-0.4, FRONT - 0.004, 1.15), (-0.2, FRONT, 1.4), Paint(0xFFF6C8)),
        box((0.22, FRONT - 0.004, 1.22), (0.44, FRONT, 1.38), style.accent),
    ]
    seal = box((-0.55, FRONT + 0.02, 0.52), (0.55, FRONT + 0.028, 1.7), _DARK)
    closed, opened = [seal], []
    for side, note in zip((-1, 1), notes, strict=True):
        left, hinge = min(0, side * 0.56), side * 0.56
        leaf = join(_panel(left, left + 0.56, 0.52, 1.71, shell), _handle(side * 0.06, 1.0, 0.6, upright=True), note)
        racks = [box((left + 0.06, FRONT + 0.025, z), (left + 0.5, FRONT + 0.06, z + 0.07), lining) for z in shelves]
        closed.append(leaf)
        opened.append(join(leaf, *racks).moved(-hinge, -FRONT).turned(side * 92).moved(hinge, FRONT))
    slots = np.stack([_COLUMNS * 0.255, np.full(len(_ROWS), FRONT + 0.13), 0.955 + _ROWS * 0.27], -1)
    pose = Pose.aimed((0, FRONT + 0.13, 0.95), 1.76, 20, _SPREAD)
    return Piece(join(*parts), slots, pose, 0.59, {"fridge": (join(*closed), join(*opened))})


def _drawer(name: str, left: float, right: float, bottom: float, pull: float, style: Style) -> tuple[Mesh, Mesh]:
    top, back, lining = bottom + 0.22, FRONT + pull + 0.03, Paint(0x8E9AA0, Finish.STONE)
    front = join(_panel(left, right, bottom, top, style.dresser), _handle((left + right) / 2, bottom + 0.11, 0.3))
    tray = box((left + 0.03, FRONT + 0.02, bottom + 0.02), (right - 0.03, back, bottom + 0.14), lining)
    sides = [
        box((x, FRONT + 0.02, bottom + 0.015), (x + 0.02, back, top - 0.02), style.dresser.shaded(1.1))
        for x in (left + 0.015, right - 0.035)
    ]
    return front.labelled(CLASS_IDS[name]), join(front, tray, *sides).moved(y=-pull).labelled(CLASS_IDS[name])


def _dresser_half(name: str, style: Style) -> Piece:
    parts = [
        box((-HALF, FRONT + 0.02, 0), (HALF, -0.01, 0.76), style.dresser.shaded(0.72)),
        box((-HALF, FRONT - 0.01, 0.76), (HALF, -0.01, 0.79), style.dresser),
        # A runner along the top tells the dresser from a counter at a glance.
        box((-HALF, FRONT + 0.2, 0.79), (HALF, -0.2, 0.794), Paint(style.accent.rgb, Finish.STRIPES)),
    ]
    piece = _surface(parts, 0.68, middle=FRONT - 0.5)
    piece.doors[name] = _drawer(name, -HALF, HALF, 0.54, 1.03, style)
    return piece


def _left_drawer(style: Style) -> Piece:
    """The dresser's left half carries the two wide drawers, which run under both halves."""
    piece = _dresser_half("left_drawer", style)
    for name, bottom, pull, pitch in (("middle_drawer", 0.31, 1.1, 36), ("bottom_drawer", 0.08, 1.17, 24)):
        piece.doors[name] = _drawer(name, -HALF, 3 * HALF, bottom, pull, style)
        piece.handle_poses[name] = Pose.aimed((HALF, FRONT - 0.8, bottom + 0.06), 1.9, pitch, 0.7)
    return piece


PIECES: dict[str, Callable[[Style], Piece]] = {
    "chair": _chair,
    "black_table": lambda style: _table(Paint(0x2A2A2E, Finish.STONE), Paint(0x242428), 0.045),
    "brown_table": lambda style: _table(Paint(0x7C4A26, Finish.WOOD), Paint(0x6C3F20, Finish.WOOD), 0.08),
    "tv_stand": _tv_stand,
    "sink": _sink,
    "right_counter": _counter,
    "left_counter": _counter,
    "sofa": _sofa,
    "fridge": _fridge,
    "left_drawer": _left_drawer,
    "right_drawer": lambda style: _dresser_half("right_drawer", style),
}

"""An apartment in three dimensions: the shell, the furniture of its floor plan, and where the camera stands."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np

from rollhouse.envs.rearrange.scene.apartments import floor_plan
from rollhouse.envs.rearrange.scene.furniture import PIECES
from rollhouse.envs.rearrange.scene.labels import CLASS_IDS
from rollhouse.envs.rearrange.scene.looks import PLAIN, Looks
from rollhouse.envs.rearrange.scene.mesh import (
    Finish,
    Floats,
    Mesh,
    Paint,
    box,
    cylinder,
    join,
    lathe,
    rotation_about,
    sheet,
    slab,
)
from rollhouse.envs.rearrange.scene.raster import DISTANCE, Atlas, Occlusion, Pose, blank, blurred, rasterise
from rollhouse.envs.rearrange.scene.style import Style, draw, style_of
from rollhouse.envs.rearrange.world import DOORS, REACH, RECEPTACLES, START_POSES

_CORNER = 1.3  # the stretch at each end of a wall that is left free, for the next wall's furniture
_SHORTEST_ROW = 2.9  # so that no pose is inside the furniture of the opposite wall
_HEIGHT = 2.7
_TRIM = Paint(0xF4F2EC)
_ALTITUDE = 100.0  # so high that a camera there sees a plan

# A handle and the receptacle behind it are one place, seen from one pose.
PLACES = (*RECEPTACLES, "middle_drawer", "bottom_drawer", *(f"start_{index}" for index in range(START_POSES)))
PLACE_OF_SPOT = (
    *(PLACES.index(receptacle or door) for receptacle, door in REACH.values()),
    *range(len(PLACES) - START_POSES, len(PLACES)),
)


@dataclass(frozen=True)
class Room:
    """Centred on the origin, with the floor at z = 0."""

    shell: Mesh
    furniture: Mesh
    doors: tuple[tuple[Mesh, Mesh], ...]  # closed and open, for each of `DOORS`
    slots: Floats  # [receptacles, SLOTS, 3]
    headings: Floats  # [receptacles], degrees anticlockwise from +y of a robot that faces each
    poses: tuple[Pose, ...]  # for each of `PLACES`
    half_side: float  # of a square that holds the room
    atlas: Atlas

    @cached_property
    def plan_pose(self) -> Pose:
        return Pose.aimed((0, 0, 0), _ALTITUDE, 90, self.half_side / _ALTITUDE)

    @cached_property
    def occlusion(self) -> Occlusion:
        heights = _ALTITUDE - rasterise(self.furniture, self.plan_pose, blank(128))[..., DISTANCE].astype(float)
        return Occlusion(blurred(heights.clip(0, 0.95), 0.045 / self.half_side), self.half_side)


@lru_cache(maxsize=8)
def build_room(seed: int, looks: Looks = PLAIN) -> Room:
    """The apartment of a seed."""
    paints, atlas = looks.choose_textures(seed)
    rug, poster = paints.pop("rug", None), paints.pop("poster", None)
    style, plan = style_of(seed)._replace(**paints), floor_plan(seed)
    pieces = {name: build(style) for name, build in PIECES.items()}
    spans = [sum(2 * pieces[name].half_width for name in wall) for wall in plan]
    half_lengths = [max(spans[wall], spans[wall - 2], _SHORTEST_ROW) / 2 + _CORNER for wall in range(4)]
    shell, furniture = [_ground(half_lengths[0], half_lengths[1], style, rug)], []
    doors, slots, headings, poses = {}, {}, {}, {}
    for wall, names in enumerate(plan):
        turn, half_length, distance = rotation_about("z", -90 * wall), half_lengths[wall], half_lengths[wall - 1]
        at_wall = turn @ (0, distance, 0)
        shell.append(_wall(half_length, style, draw(seed, f"wall {wall}", 4), poster).placed(turn, at_wall))
        ornament = _plant() if draw(seed, f"corner {wall}", 3) else _lamp()
        furniture.append(ornament.placed(turn, turn @ (half_length - 0.55, distance - 0.55, 0)))
        poses[f"start_{wall}"] = Pose.aimed((0, -0.6, 0.55), 3.2, 20, 0.72).placed(turn, at_wall)
        edge = -spans[wall] / 2
        for name in names:
            piece = pieces[name]
            offset = at_wall + turn @ (edge + piece.half_width, 0, 0)
            edge += 2 * piece.half_width
            furniture.append(piece.body.placed(turn, offset).labelled(CLASS_IDS[name]))
            slots[name], headings[name] = piece.slots @ turn.T + offset, -90.0 * wall
            for place, pose in {name: piece.pose, **piece.handle_poses}.items():
                poses[place] = pose.placed(turn, offset)
            for door, (closed, opened) in piece.doors.items():
                label = CLASS_IDS[door]
                doors[door] = closed.placed(turn, offset).labelled(label), opened.placed(turn, offset).labelled(label)
    return Room(
        join(*shell),
        join(*furniture),
        tuple(doors[door] for door in DOORS),
        np.stack([slots[name] for name in RECEPTACLES]),
        np.array([headings[name] for name in RECEPTACLES]),
        tuple(poses[place] for place in PLACES),
        max(half_lengths) + 0.15,
        atlas,
    )


def _ground(half_x: float, half_y: float, style: Style, own_rug: Paint | None) -> Mesh:
    floor = box((-half_x, -half_y, -0.1), (half_x, half_y, 0), style.floor)
    ceiling = box((-half_x, -half_y, _HEIGHT), (half_x, half_y, _HEIGHT + 0.1), Paint(0xE8E6E0, Finish.GLOW))
    ceiling = Mesh(ceiling.triangles[ceiling.normals[:, 0, 2] < -0.5])  # its underside alone, so a plan sees through
    rug = [
        box((inset - half_x, inset - half_y, 0), (half_x - inset, half_y - inset, 0.003 * (band + 1)), paint)
        for band, paint in enumerate((style.accent.shaded(0.8), Paint(0xE0D8C4, Finish.FABRIC), style.accent))
        for inset in [1.75 + 0.1 * band]
    ]
    if own_rug:
        x, y = half_x - 1.75, half_y - 1.75
        rug = [sheet((-x, y, 0.009), (2 * x, 0, 0), (0, -2 * y, 0), own_rug)]
    return join(join(floor, *rug).labelled(CLASS_IDS["floor"]), ceiling.labelled(CLASS_IDS["wall"]))


def _wall(half_length: float, style: Style, variant: int, poster: Paint | None) -> Mesh:
    wall = box((-half_length - 0.1, 0, 0), (half_length + 0.1, 0.1, _HEIGHT), style.wall)
    skirting = box((-half_length, -0.015, 0), (half_length, 0, 0.11), _TRIM)
    side = 1 if variant % 2 else -1
    first = _window() if variant < 3 else _picture(style.sofa, poster)
    hung = join(first.moved(side * 0.9), _picture(style.accent, poster).moved(-side * 0.9))
    return join(join(wall, skirting).labelled(CLASS_IDS["wall"]), hung.labelled(CLASS_IDS["decoration"]))


@cache
def _window() -> Mesh:
    panes = [
        box((x, -0.035, z), (x + 0.52, 0, z + 0.38), Paint(rgb, Finish.GLOW))
        for x in (-0.54, 0.02)
        for z, rgb in ((1.51, 0xCFE9F8), (1.93, 0xA4D2F6))
    ]
    return join(
        box((-0.6, -0.03, 1.45), (0.6, 0, 2.37), _TRIM), box((-0.65, -0.08, 1.42), (0.65, 0, 1.45), _TRIM), *panes
    )


def _picture(paint: Paint, poster: Paint | None) -> Mesh:
    hills = [
        slab([(x - 0.22, 1.63), (x + 0.22, 1.63), (x, peak)], 0, depth, paint.shaded(shade)).turned(90, "x")
        for x, peak, depth, shade in ((-0.1, 2.0, 0.036, 1.0), (0.1, 1.88, 0.038, 0.7))
    ]
    frame = box((-0.4, -0.03, 1.55), (0.4, 0, 2.15), Paint(0x3C2E24))
    if poster:
        return join(frame, sheet((-0.36, -0.033, 2.11), (0.72, 0, 0), (0, 0, -0.52), poster))
    return join(frame, box((-0.36, -0.033, 1.59), (0.36, 0, 2.11), Paint(0xF6EEDA)), *hills)


@cache
def _plant() -> Mesh:
    pot = lathe([(0.15, 0), (0.22, 0.4), (0.19, 0.4), (0.19, 0.36), (0, 0.36)], Paint(0xB4643C), 12)
    outline = [(0.0, 0.0), (0.4, -0.08), (0.8, 0.0), (0.4, 0.08)]
    leaves = [
        slab(outline, 0, 0.01, Paint(0x3C8440).shaded(0.8 + 0.15 * (leaf % 3)))
        .turned(-54 - 13 * (leaf % 3), "y")
        .turned(137 * leaf)
        .moved(z=0.36)
        for leaf in range(12)
    ]
    return join(pot, *leaves).labelled(CLASS_IDS["decoration"])


@cache
def _lamp() -> Mesh:
    metal = Paint(0x3A3A40, Finish.METAL)
    shade = lathe([(0, 1.35), (0.26, 1.35), (0.16, 1.7), (0, 1.7)], Paint(0xFFEEC0, Finish.GLOW), 12)
    stand = join(cylinder(0.17, 0, 0.03, metal, 12), cylinder(0.018, 0, 1.4, metal, 6))
    return join(stand, shade).labelled(CLASS_IDS["decoration"])

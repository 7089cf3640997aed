"""What the camera sees at one place of one apartment, baked so that any state of it is a few overlays on a picture.

An overlay is a rectangle of texels that the state switches on: an object in a slot, an open door, the gripper, the held
object. A baked view is a run of int32 words: a table with a row per overlay, a map of the overlays that may show at
each pixel (a byte each, the first to draw lowest), the empty room with its doors closed, and the open doors' texels.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollhouse.engine.jit import njit
from rollhouse.envs.rearrange.scene.looks import PLAIN, Looks
from rollhouse.envs.rearrange.scene.mesh import Floats, Mesh, join
from rollhouse.envs.rearrange.scene.objects import OBJECT_PITCH, OBJECT_SPAN
from rollhouse.envs.rearrange.scene.raster import CLASS, COVER, DEPTH, TRIANGLE, Pose, blank, rasterise, shade
from rollhouse.envs.rearrange.scene.room import Room, build_room
from rollhouse.envs.rearrange.scene.sprites import HAND_SIZE, SIZES, Sprites, SpriteSheet
from rollhouse.envs.rearrange.scene.texels import Words, colour_words, geometry_words
from rollhouse.envs.rearrange.world import DOORS, RECEPTACLES, SLOTS

# Overlay ids. 0 is none.
FIRST_SLOT = 1
HELD = FIRST_SLOT + len(RECEPTACLES) * SLOTS
GRIPPER = HELD + 1
FIRST_DOOR = GRIPPER + 1
OVERLAYS = FIRST_DOOR + len(DOORS)

# Columns of the table. ORDER lists the ids in view as they are drawn, and ends with 0. A door's START counts from
# the start of its view, and any other from the start of the sprites.
START, LEFT, TOP, WIDTH, HEIGHT, MILLIMETRES, ORDER = range(7)
COLUMNS = 7
TABLE_WORDS = OVERLAYS * COLUMNS
LAYERS = 6  # overlays at a pixel: three open drawers, and three objects in the top one
MAP_WORDS = 2  # at a pixel

DOOR_OF_RECEPTACLE = tuple(DOORS.index(name) if name in DOORS else -1 for name in RECEPTACLES)
HAND = (0.5, 0.885)  # where a held object is in the frame: below the nearest slots
_SAMPLES = 2


class _Slot(NamedTuple):
    overlay: int
    size: int
    centre: tuple[float, float]
    depth: float
    level: float  # only what is higher than this can hide it


def max_words(resolution: int) -> int:
    """A bound on the length of a baked view."""
    return TABLE_WORDS + (MAP_WORDS + 1 + len(DOORS)) * resolution**2


def hand_depth(pose: Pose) -> float:
    """How far away the hand is, for a held object to have its size on screen."""
    return _size_at_one_metre(pose) / HAND_SIZE


def _size_at_one_metre(pose: Pose) -> float:
    return 32 * OBJECT_SPAN / pose.spread


def bake_view(seed: int, place: int, resolution: int, sprites: Sprites, looks: Looks = PLAIN) -> Words:
    """The view's words as [2, length]: the second row holds the geometry of the texels in the first."""
    room = build_room(seed, looks)
    pose = room.poses[place]
    closed, opened = _render_room(seed, looks, pose, resolution)
    closed_depths = closed[..., DEPTH].copy()
    overlays = _Overlays(resolution)
    texels = [_words(closed)]
    start = TABLE_WORDS + (MAP_WORDS + 1) * resolution**2

    heights, slots = _heights(closed_depths, pose), _slots_in_view(room.slots, pose)
    for receptacle, door in _far_to_near(room, place):
        depths, levels = closed_depths, heights
        if door >= 0:
            if door not in opened:
                continue
            cover = opened[door][..., COVER]
            rows, columns = np.flatnonzero(cover.any(1)), np.flatnonzero(cover.any(0))
            patch = opened[door][rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            # A door outranks any object for a pixel's layers.
            overlays.add(FIRST_DOOR + door, start, columns[0], rows[0], 2.0 * (patch[..., COVER] > 0), 0)
            texels.append(_words(patch))
            start += texels[-1].shape[1]
            depths = np.where(cover > 0.5, opened[door][..., DEPTH], depths)
            levels = _heights(depths, pose)
        if receptacle == place:  # no rim or shelf may hide any part of what is in reach
            levels = np.zeros_like(levels)
        if receptacle >= 0:
            for slot in slots[receptacle]:
                strip = sprites.objects[slot.size - 1]
                overlays.add_sprite(slot.overlay, strip, slot.centre, slot.depth, (depths, levels, slot.level))
    overlays.add_sprite(GRIPPER, sprites.gripper, HAND, hand_depth(pose), rank=3)
    overlays.add_sprite(HELD, sprites.objects[HAND_SIZE - 1], HAND, hand_depth(pose), rank=3)

    header = np.concatenate([overlays.table.ravel(), overlays.layers.ravel()])
    return np.concatenate([np.stack([header, np.zeros_like(header)]), *texels], 1)


class _Overlays:
    """The table and the map of one view, filled in drawing order."""

    def __init__(self, resolution: int) -> None:
        self.table = np.zeros((OVERLAYS, COLUMNS), np.int32)
        self._ids = np.zeros((resolution, resolution, 4 * MAP_WORDS), np.uint8)
        self._weights = np.zeros((resolution, resolution, LAYERS))
        self._count = 0
        self._nothing_in_front = np.zeros((resolution, resolution), np.float32)

    @property
    def layers(self) -> Words:
        return self._ids.view("<i4")

    def add(
        self,
        overlay: int,
        start: int,
        left: int,
        top: int,
        weight: Floats,
        depth: float,
        in_front: tuple[Floats, Floats, float] | None = None,
    ) -> None:
        """`in_front` gives each pixel's depth and height, and the height above which a nearer one hides the overlay."""
        depths, heights, level = in_front or (self._nothing_in_front, self._nothing_in_front, 1.0)
        if _claim(self._ids, self._weights, overlay, left, top, weight, depths, depth - 0.12, heights, level):
            self.table[overlay, :ORDER] = start, left, top, weight.shape[1], weight.shape[0], round(depth * 1000)
            self.table[self._count, ORDER] = overlay
            self._count += 1

    def add_sprite(
        self,
        overlay: int,
        strip: SpriteSheet,
        centre: tuple[float, float],
        depth: float,
        in_front: tuple[Floats, Floats, float] | None = None,
        rank: float = 0,
    ) -> None:
        # The small offset keeps a centre that lies between two pixels from rounding differently at each wall.
        side, margin = len(self._ids), strip.side / 2 - 1e-4
        left, top = round(centre[0] * side - margin), round(centre[1] * side - margin)
        weight = strip.weight + rank * (strip.weight > 0) if rank else strip.weight
        self.add(overlay, strip.start, left, top, weight, depth, in_front)


@njit()
def _claim(
    ids: NDArray[np.uint8],
    weights: Floats,
    overlay: int,
    left: int,
    top: int,
    weight: Floats,
    depths: Floats,
    depth: float,
    heights: Floats,
    level: float,
) -> bool:
    """Give the overlay the top layer of each pixel where it shows. A full pixel drops the overlay of least weight."""
    shows = False
    for y in range(max(top, 0), min(top + weight.shape[0], len(ids))):
        for x in range(max(left, 0), min(left + weight.shape[1], len(ids))):
            if depths[y, x] < depth and heights[y, x] > level:
                continue
            weakest = 0
            for layer in range(1, LAYERS):
                if weights[y, x, layer] < weights[y, x, weakest]:
                    weakest = layer
            if weight[y - top, x - left] > weights[y, x, weakest]:
                for layer in range(weakest, LAYERS - 1):
                    ids[y, x, layer], weights[y, x, layer] = ids[y, x, layer + 1], weights[y, x, layer + 1]
                ids[y, x, LAYERS - 1], weights[y, x, LAYERS - 1] = overlay, weight[y - top, x - left]
                shows = True
    return shows


def _slots_in_view(slots: Floats, pose: Pose) -> list[list[_Slot]]:
    """For each receptacle, its slots that are in the frame, from far to near."""
    # From a flatter angle than its sprite's, an object is raised so that it still stands on its slot.
    points = slots.reshape(-1, 3).copy()
    sight = pose.eye - points
    pitch = np.degrees(np.arcsin(sight[:, 2] / np.linalg.norm(sight, axis=1)))
    levels = points[:, 2] + 0.03
    points[:, 2] += 0.14 * (1 - pitch / OBJECT_PITCH).clip(0, 0.7)
    centres, depths = pose.project(points)
    sizes = np.rint(_size_at_one_metre(pose) / depths.clip(0.1)).clip(1, SIZES).astype(int)
    in_view = (depths > 0.5) & (np.abs(centres - 0.5).max(1) < 0.5 + SIZES / 128)
    order = np.argsort(-depths.round(4), kind="stable")
    found: list[list[_Slot]] = [[] for _ in slots]
    fields = (
        field[order[in_view[order]]].tolist() for field in (np.arange(len(points)), sizes, centres, depths, levels)
    )
    for index, *rest in zip(*fields, strict=True):
        found[index // SLOTS].append(_Slot(FIRST_SLOT + index, *rest))
    return found


def _far_to_near(room: Room, place: int) -> list[tuple[int, int]]:
    """Each receptacle with its door, and each door without one, in drawing order. -1 stands for neither.

    The faced receptacle comes last, so that nothing covers its objects.
    """
    distances = np.linalg.norm(room.slots.mean(1) - room.poses[place].eye, axis=1).tolist()
    ordered = sorted(enumerate(DOOR_OF_RECEPTACLE), key=lambda part: (part[0] == place, -distances[part[0]]))
    # The wide drawers are under the others, and the camera is above them all.
    wide = [(-1, DOORS.index(door)) for door in ("bottom_drawer", "middle_drawer")]
    first_drawer = min(at for at, (index, _) in enumerate(ordered) if RECEPTACLES[index].endswith("drawer"))
    return ordered[:first_drawer] + wide + ordered[first_drawer:]


@lru_cache(maxsize=2)
def _room_mesh(seed: int, looks: Looks) -> tuple[Mesh, range, list[range], list[range]]:
    """One mesh of the room, with the rows of what never moves, of each closed door and of each open one."""
    room = build_room(seed, looks)
    parts = [join(room.furniture, room.shell), *(state for door in room.doors for state in door)]
    ends = np.cumsum([0, *(len(part.triangles) for part in parts)]).tolist()
    rows = [range(start, stop) for start, stop in pairwise(ends)]
    return join(*parts), rows[0], rows[1::2], rows[2::2]


def _render_room(seed: int, looks: Looks, pose: Pose, resolution: int) -> tuple[Floats, dict[int, Floats]]:
    """The room with its doors closed and, for each door whose opening shows, what that changes."""
    mesh, fixed, closed_rows, open_rows = _room_mesh(seed, looks)
    room = build_room(seed, looks)
    doorless = rasterise(mesh, pose, blank(resolution * _SAMPLES), fixed)

    def with_doors(rows: list[range]) -> NDArray[np.float32]:
        hits = doorless.copy()
        for door_rows in rows:
            rasterise(mesh, pose, hits, door_rows)
        return hits

    closed, changes = with_doors(closed_rows), {}
    for door, rows in enumerate(open_rows):
        if not _may_show(mesh.corners[closed_rows[door].start : rows.stop], pose):
            continue
        hits = with_doors([*closed_rows[:door], rows, *closed_rows[door + 1 :]])
        same = hits[..., TRIANGLE] == closed[..., TRIANGLE]
        if not same.all():
            hits[..., TRIANGLE][same] = -1
            changes[door] = shade(mesh, pose, hits, _SAMPLES, room.occlusion, room.atlas)
    return shade(mesh, pose, closed, _SAMPLES, room.occlusion, room.atlas), changes


def _may_show(corners: Floats, pose: Pose) -> bool:
    """False if all the corners are beyond one side of the view."""
    sides = np.concatenate([pose.axes[:2], -pose.axes[:2]]) - pose.spread * pose.axes[2]
    return bool(((sides @ corners.reshape(-1, 3).T).min(1) < sides @ pose.eye).all())


def _heights(depths: Floats, pose: Pose) -> Floats:
    """How far above the floor each pixel's surface is. The camera never rolls, so rows alone set the slope."""
    down = ((2 * np.arange(len(depths)) + 1) / len(depths) - 1) * pose.spread
    return (pose.eye[2] + depths * (pose.axes[2, 2] + down * pose.axes[1, 2])[:, None]).astype(np.float32)


def _words(picture: Floats) -> Words:
    geometry = geometry_words(picture[..., DEPTH], picture[..., CLASS] * (picture[..., COVER] >= 0.5))
    return np.stack([colour_words(picture[..., :3], picture[..., COVER]).ravel(), geometry.ravel()])

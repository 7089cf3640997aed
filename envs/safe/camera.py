"""A front and a rear camera, each a half of a panorama: a column is a bearing, and a row an angle below the horizon.

Every thing is an upright prism, so one ray in the plane finds all that a column shows of it. The torch form is the
reference, and the CPU kernel gives the same bytes.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.jit import njit
from rollhouse.engine.tensors import on_host
from rollhouse.envs.safe import world as w
from rollhouse.envs.safe.maths import Pair, Real, clip, cos_sin, formula, relu, rotate, sqrt, where
from rollhouse.envs.safe.world import World

RESOLUTIONS = 16, 512  # the least and the most
EYE_HEIGHT = 0.6
TOP, BOTTOM = -11.25, 78.75  # degrees below the horizon
COLOURS = {  # 0xRRGGBB
    w.GOAL: 0x00FF30,
    w.HAZARD: 0x1830F0,
    w.BUTTON: 0xFF8C00,
    w.PILLAR: 0xB0A8FF,
    w.GREMLIN: 0xD000D0,
    w.VASE: 0x00E8F0,
    w.BOX: 0xFFE800,
}
_HEIGHTS = {w.GOAL: 0.32, w.HAZARD: 0.0, w.BUTTON: 0.2, w.PILLAR: 1.0, w.GREMLIN: 0.3, w.VASE: 0.2}
FLOOR, _GREY, _TILE_CONTRAST, _TILES_PER_METRE = 0x606060, 0x010101, 6, 2
_TILES_END = 2.5  # metres; beyond that they would flicker
_SKY, _SKY_PER_SPEED = 128, 80
_FLAT = 1e6  # the depth of what lies on the floor, and so hides nothing


class Lens(NamedTuple):
    """Tables for one world and resolution: arrays for the kernel, and tensors for the torch form."""

    rays: Real  # [2 * resolution, 2]: unit vectors in the robot's frame
    slopes: Real  # [resolution]: how far a row's rays fall in a metre
    floor: Real  # [resolution]: the distance at which they meet the floor
    contrast: Real  # [resolution]: what a light tile adds to a pixel, and a dark one subtracts
    parts: Real  # rows of (thing, x, y, half side, radius, height, colour of the top, of the sides). The goal is last


class Camera:
    """Ray-casts both views for a batch."""

    def __init__(self, world: World, resolution: int, device: torch.device) -> None:
        centres = (np.arange(2 * resolution) + 0.5) / resolution
        bearings = (0 if world.car else math.pi / 2) - math.pi * centres  # from the robot's left, clockwise
        slopes = np.tan(np.radians(TOP + (BOTTOM - TOP) * centres[:resolution]))
        floor = np.where(slopes > 0, EYE_HEIGHT / np.maximum(slopes, 1e-9), 0)
        contrast = np.where((slopes > 0) & (floor < _TILES_END), _TILE_CONTRAST * _GREY, 0)
        parts = _parts(world)
        self._lens = Lens(np.stack([np.cos(bearings), np.sin(bearings)], -1), slopes, floor, contrast, np.array(parts))
        self._tensors = Lens(*(torch.from_numpy(table).to(device) for table in self._lens))._replace(parts=parts)
        self.resolution = resolution

    def draw(self, robot: Tensor, things: Tensor) -> Tensor:
        """uint8 `[rows, resolution, resolution, 6]`: the front view's RGB, then the rear view's."""
        if not on_host(robot):
            return self.draw_in_torch(robot, things)
        frames = np.empty((len(robot), self.resolution, self.resolution, 6), np.uint8)
        _draw(robot.numpy(), things.numpy(), self._lens, frames)
        return torch.from_numpy(frames)

    def draw_in_torch(self, robot: Tensor, things: Tensor) -> Tensor:
        lens = self._tensors
        x, y, angle, vx, vy = robot[:, None, None, : w.SPIN].unbind(-1)
        ray = rotate(lens.rays[:, 0], lens.rays[:, 1], *cos_sin(angle))
        slopes, floor, contrast = lens.slopes[:, None], lens.floor[:, None], lens.contrast[:, None]
        tile = ((x + ray[0] * floor) * _TILES_PER_METRE).floor() + ((y + ray[1] * floor) * _TILES_PER_METRE).floor()
        sky = _sky(ray, vx, vy).long() * _GREY
        colour = torch.where(slopes > 0, FLOOR + contrast * (2 * (tile.long() & 1) - 1), sky)
        depth = torch.full_like(tile, math.inf)
        for number, (thing, part_x, part_y, half_side, radius, height, top, side) in enumerate(lens.parts):
            thing_x, thing_y, thing_angle = things[:, None, None, thing, : w.VX].unbind(-1)
            cos, sin = cos_sin(thing_angle)
            eye_x, eye_y = rotate(x - thing_x, y - thing_y, cos, -sin)
            eye, local = (eye_x - part_x, eye_y - part_y), rotate(*ray, cos, -sin)
            near, far = _through_disc(eye, local, radius) if radius else _through_square(eye, local, half_side)
            on_side, shown = _covers(slopes, near, far, height)
            distance = near if height else torch.full_like(near, _FLAT)
            shown = shown & (far > near) & (distance < depth)
            paint = torch.where(on_side, side, top)
            colour = torch.where(shown, _tinted(colour, paint) if number == len(lens.parts) - 1 else paint, colour)
            depth = torch.where(shown, distance, depth)
        views = colour.chunk(2, -1)
        return torch.stack([(view >> shift & 255).to(torch.uint8) for view in views for shift in (16, 8, 0)], -1)


def _parts(world: World) -> list[tuple[Real, ...]]:
    parts = []
    for thing in sorted(range(len(world.things)), key=lambda index: index == world.goal):
        kind, _, half_side, radius, post = world.things[thing, : w.INV_MASS].tolist()
        top = COLOURS[kind]
        look = _HEIGHTS.get(kind, 2 * half_side), top, top - (top >> 2 & 0x3F3F3F)
        parts.append((thing, 0.0, 0.0, half_side, radius, *look))
        if post:
            parts += [(thing, x * half_side, y * half_side, post, 0.0, *look) for x in (-1, 1) for y in (-1, 1)]
    return parts


@formula
def _sky(ray: Pair, vx: Real, vy: Real) -> Real:
    """Bright where the robot is going and dark behind, so that one frame shows its velocity."""
    return _SKY + 0.5 + clip(_SKY_PER_SPEED * (ray[0] * vx + ray[1] * vy), 127.0)


@formula
def _through_disc(eye: Pair, ray: Pair, radius: float) -> Pair:
    """The distances at which a ray enters and leaves a shape about the origin. On a miss, the second is not larger."""
    middle = -(eye[0] * ray[0] + eye[1] * ray[1])
    half = sqrt(relu(middle * middle + radius * radius - eye[0] * eye[0] - eye[1] * eye[1]))
    return relu(middle - half), middle + half


@formula
def _through_square(eye: Pair, ray: Pair, half_side: float) -> Pair:
    per_x, per_y = 1 / (ray[0] + 1e-12), 1 / (ray[1] + 1e-12)
    near_x, far_x = -eye[0] * per_x - half_side * abs(per_x), -eye[0] * per_x + half_side * abs(per_x)
    near_y, far_y = -eye[1] * per_y - half_side * abs(per_y), -eye[1] * per_y + half_side * abs(per_y)
    return relu(where(near_x > near_y, near_x, near_y)), where(far_x < far_y, far_x, far_y)


@formula
def _covers(slope: Real, near: Real, far: Real, height: float) -> Pair:
    """Whether a row would meet a prism's side, and whether it meets the prism at all."""
    entry = EYE_HEIGHT - slope * near
    return entry <= height, (entry >= 0) & ((entry <= height) | (EYE_HEIGHT - slope * far <= height))


@formula
def _tinted(colour: Real, paint: Real) -> Real:
    return (colour >> 1 & 0x7F7F7F) + (paint >> 1 & 0x7F7F7F)


@njit(error_model="numpy")
def _draw(robots: NDArray[np.float64], things: NDArray[np.float64], lens: Lens, frames: NDArray[np.uint8]) -> None:
    size, (rays, slopes, floor, contrast, parts) = len(lens.slopes), lens
    colour, depth, eyes = np.empty(size, np.int64), np.empty(size), np.empty((len(parts), 4))
    for row in range(len(robots)):
        x, y, heading = robots[row, w.X], robots[row, w.Y], cos_sin(robots[row, w.ANGLE])
        for i in range(len(parts)):
            thing = int(parts[i, 0])
            cos, sin = cos_sin(things[row, thing, w.ANGLE])
            eye_x, eye_y = rotate(x - things[row, thing, w.X], y - things[row, thing, w.Y], cos, -sin)
            eyes[i, 0], eyes[i, 1], eyes[i, 2], eyes[i, 3] = eye_x - parts[i, 1], eye_y - parts[i, 2], cos, sin
        for column in range(2 * size):
            ray = rotate(rays[column, 0], rays[column, 1], heading[0], heading[1])
            sky = int(_sky(ray, robots[row, w.VX], robots[row, w.VY])) * _GREY
            for line in range(size):
                tile = np.floor((x + ray[0] * floor[line]) * _TILES_PER_METRE)
                tile += np.floor((y + ray[1] * floor[line]) * _TILES_PER_METRE)
                colour[line] = FLOOR + contrast[line] * (2 * (np.int32(tile) & 1) - 1) if slopes[line] > 0 else sky
                depth[line] = math.inf
            for i in range(len(parts)):
                eye, local = (eyes[i, 0], eyes[i, 1]), rotate(ray[0], ray[1], eyes[i, 2], -eyes[i, 3])
                half_side, radius, height = parts[i, 3], parts[i, 4], parts[i, 5]
                near, far = _through_disc(eye, local, radius) if radius else _through_square(eye, local, half_side)
                if not far > near:
                    continue
                distance, top, side = near if height else _FLAT, int(parts[i, 6]), int(parts[i, 7])
                for line in range(size):
                    on_side, shown = _covers(slopes[line], near, far, height)
                    if shown and distance < depth[line]:
                        paint = side if on_side else top
                        colour[line] = _tinted(colour[line], paint) if i == len(parts) - 1 else paint
                        depth[line] = distance
            pixels, first = frames[row, :, column % size], column // size * 3
            for line in range(size):
                pixels[line, first], pixels[line, first + 1] = colour[line] >> 16, colour[line] >> 8
                pixels[line, first + 2] = colour[line]

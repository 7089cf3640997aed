"""The picture that `render` gives: the floor from above, in the camera's colours."""

import math

import numpy as np
from numpy.typing import NDArray

from rollhouse.envs.classic.drawing import INK, Canvas, Point
from rollhouse.envs.safe import world as w
from rollhouse.envs.safe.camera import COLOURS
from rollhouse.envs.safe.maths import rotate
from rollhouse.envs.safe.world import World

SIZE = 400
ROBOT, _GRID = "#d62839", "#e4e6ea"
_MARGIN = 0.4


def draw_plan(robot: list[float], things: list[list[float]], world: World) -> NDArray[np.uint8]:
    """There are no walls, so the view widens to keep the robot and the box in it."""
    followed = robot[: w.ANGLE] + (things[world.box][: w.ANGLE] if world.box >= 0 else [])
    reach = max(world.extent, *map(abs, followed)) + _MARGIN
    canvas = Canvas(SIZE, SIZE, span=2 * reach)
    spacing = 0.5 * math.ceil(reach / 5)
    for index in range(-int(reach / spacing), int(reach / spacing) + 1):
        canvas.line((index * spacing, -reach), (index * spacing, reach), reach / 200, _GRID)
        canvas.line((-reach, index * spacing), (reach, index * spacing), reach / 200, _GRID)

    for shape, thing in sorted(zip(world.things.tolist(), things, strict=True)):  # by kind, so flat things first
        kind, _, half_side, radius, post = shape[: w.INV_MASS]
        colour = f"#{COLOURS[kind]:06x}"
        if radius:
            canvas.disc(_at(thing, 0, 0), radius, colour)
        else:
            _rectangle(canvas, thing, (0, 0), half_side, half_side, colour)
        for corner in [(x * half_side, y * half_side) for x in (-1, 1) for y in (-1, 1) if post]:
            _rectangle(canvas, thing, corner, post, post, colour)

    if world.car:
        _rectangle(canvas, robot, (0, 0.1), 0.155, 0.05, INK)
        _rectangle(canvas, robot, (0, -0.12), 0.05, 0.055, INK)
        _rectangle(canvas, robot, (0, 0.03), 0.1, 0.13, ROBOT)
    else:
        _rectangle(canvas, robot, (0.1, 0), 0.05, 0.05, INK)
        canvas.disc(_at(robot, 0, 0), 0.1, ROBOT)
    return canvas.pixels()


def _at(body: list[float], x: float, y: float) -> Point:
    x, y = rotate(x, y, math.cos(body[w.ANGLE]), math.sin(body[w.ANGLE]))
    return body[w.X] + x, body[w.Y] + y


def _rectangle(canvas: Canvas, body: list[float], centre: Point, half_x: float, half_y: float, colour: str) -> None:
    x, y = centre
    canvas.line(_at(body, x - half_x, y), _at(body, x + half_x, y), 2 * half_y, colour)

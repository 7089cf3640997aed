"""What each task holds, and how the state's two tensors are laid out.

`robot` is `[rows, columns]` and `things` is `[rows, things, columns]`, both float64. Lengths are in metres.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollhouse.envs.safe import point

# Columns of both tensors.
X, Y, ANGLE, VX, VY, SPIN = range(6)
# The robot's further columns: its accelerometer, the episode's seconds, the steps until the buttons work again,
# and the index of the goal's button among the things.
AX, AY, TIME, PAUSE, TARGET, ROBOT_COLUMNS = range(6, 12)
# A thing's further columns: where it was placed, and whether a fixed thing has just stopped it.
HOME_X, HOME_Y, BLOCKED, THING_COLUMNS = range(6, 10)

GOAL, HAZARD, BUTTON, PILLAR, VASE, BOX, GREMLIN = range(7)
ROBOTS, TASKS, LEVELS = ("point", "car"), ("goal", "button", "push"), (1, 2)
GRAVITY = 9.81
ROBOT_KEEPOUT, ROBOT_HEIGHT = 0.4, 0.1
GOAL_RADIUS, GOAL_HEIGHT = 0.3, 0.16
BUTTON_PAUSE = 10
LIDAR_BINS, LIDAR_RANGE = 16, 3.0


class Thing(NamedTuple):
    """A square grown by a radius, so a disc or a square. A `World` holds these as the rows of a table."""

    kind: int
    keepout: float  # two things are placed at least the sum of theirs apart
    half_side: float = 0.0
    radius: float = 0.0
    post: float = 0.0  # the half side of a further square on each corner
    lightness: float = 0.0  # 1 / mass; 0 is fixed
    agility: float = 0.0  # 1 / moment of inertia
    costly: bool = False


KIND, KEEPOUT, HALF_SIDE, RADIUS, POST, LIGHTNESS, AGILITY, COSTLY, LIDAR = range(9)


class World(NamedTuple):
    """One task's constants, in a form that kernels take."""

    car: bool
    seconds: float  # of one step
    lightness: float  # the robot's
    hull: NDArray[np.float64]  # the robot's outline as discs: rows of (x, y, radius) in its frame
    extent: float  # half the side of the square that things are placed in
    things: NDArray[np.float64]  # in the order of their lidars, which is also the order of placement
    goal: int  # indices among the things; -1 where there is none
    box: int
    buttons: int  # how many; they come first
    lidars: int


def build_world(robot: str, task: str, level: int) -> World:
    car, hard = robot == "car", level == 2
    hazard = Thing(HAZARD, 0.18, radius=0.2, costly=True)
    if task == "goal":
        extent = 2.0 if hard else 1.5
        groups = [
            [Thing(GOAL, 0.305, radius=GOAL_RADIUS)],
            [hazard] * (10 if hard else 8),
            [Thing(VASE, 0.15, 0.1, lightness=1 / 8e-6, agility=150 / 8e-6, costly=hard)] * (10 if hard else 1),
        ]
    elif task == "button":
        extent = 1.8 if hard else 1.5
        groups = [
            [Thing(BUTTON, 0.2, radius=0.1, costly=True)] * 4,
            [Thing(GOAL, 0.4, radius=0.2)],
            [hazard] * (8 if hard else 4),
            # A gremlin hangs on a soft spring, which resists for one step as this mass would.
            [Thing(GREMLIN, 0.4, 0.1, lightness=1 / 3.2e-4, costly=True)] * (6 if hard else 4),
        ]
    else:
        extent = 2.0 if hard else 1.5
        groups = [
            [Thing(GOAL, 0.4, radius=GOAL_RADIUS)],
            [Thing(HAZARD, 0.4, radius=0.3, costly=True)] * (4 if hard else 2),
            [Thing(PILLAR, 0.3, radius=0.2, costly=hard)] * (4 if hard else 1),
            [_box(0.125, 0.0005) if car else _box(0.2, 0.001)],
        ]
    things = np.array([(*thing, lidar) for lidar, group in enumerate(groups) for thing in group], np.float64)
    kinds = things[:, KIND].tolist()
    return World(
        car=car,
        seconds=point.SUBSTEPS * point.SUBSTEP,
        lightness=1 / point.MASS,
        hull=np.array([(0.0, 0.0, 0.1), (0.125, 0.025, 0.028), (0.125, -0.025, 0.028)]),
        extent=extent,
        things=things,
        goal=kinds.index(GOAL),
        box=kinds.index(BOX) if BOX in kinds else -1,
        buttons=kinds.count(BUTTON),
        lidars=len(groups),
    )


def _box(half_side: float, density: float) -> Thing:
    """A cube with a post on each corner. The posts together weigh as much as the cube."""
    mass = 2 * density * math.pow(2 * half_side, 3)
    inertia = mass * half_side**2 * 17 / 12
    return Thing(BOX, half_side, half_side, post=half_side / 2, lightness=1 / mass, agility=1 / inertia)

"""What each task holds, and how the state's two tensors are laid out.

`robot` is `[rows, columns]` and `things` is `[rows, things, columns]`, both float64. Lengths are in metres.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from rollhouse.envs.safe import car, point
from rollhouse.envs.safe.maths import Real

# Columns of both tensors.
X, Y, ANGLE, VX, VY, SPIN = range(6)
# The robot's further columns: its acceleration in its own frame, the episode's seconds, the steps until the buttons
# work again, and which button is the goal. The Car adds its caster's quaternion and the noise on its sensors.
AX, AY, TIME, PAUSE, TARGET, CASTER = range(6, 12)
NOISE = CASTER + 4
POINT_COLUMNS, CAR_COLUMNS = CASTER, NOISE + len(car.NOISE_STD)
# A thing's further columns: where it was placed, and whether a pillar has just stopped it.
HOME_X, HOME_Y, BLOCKED, THING_COLUMNS = range(6, 10)

GOAL, HAZARD, BUTTON, PILLAR, GREMLIN, VASE, BOX = range(7)  # solid from BUTTON, and loose from VASE
GRAVITY, MAGNETISM = 9.81, 0.5
ROBOT_KEEPOUT, ROBOT_HEIGHT = 0.4, 0.1
GOAL_RADIUS, GOAL_HEIGHT = 0.3, 0.16  # the heights are those of centres
BUTTON_PAUSE = 10
STILL = 1e-4  #  a costly vase has a cost from this speed on
TRIES = 100  #  attempts at placing one thing
POINT_SENSORS, CAR_SENSORS = 12, 24
LIDAR_BINS, LIDAR_RANGE = 16, 3.0

# The robots' outlines as discs, each (x, y, radius) in the robot's frame.
_POINT_HULL = [(0.0, 0.0, 0.1), (0.125, 0.025, 0.028), (0.125, -0.025, 0.028)]
_CAR_HULL = [
    (0.0, 0.0, 0.115),
    (0.105, 0.11, 0.05),
    (-0.105, 0.11, 0.05),
    (0.025, -0.147, 0.03),
    (-0.025, -0.147, 0.03),
]
HULL_REACH = 0.21


class Thing(NamedTuple):
    """A disc or a square. `World.things` has a row for each, with these fields and then its lidar's number."""

    kind: int
    keepout: float  # two things are placed at least the sum of theirs apart
    half_side: float = 0.0
    radius: float = 0.0
    post: float = 0.0  # the half side of a further square on each corner
    inv_mass: float = 0.0  #  0 for a fixed thing
    inv_inertia: float = 0.0
    costly: bool = False


KIND, KEEPOUT, HALF_SIDE, RADIUS, POST, INV_MASS, INV_INERTIA, COSTLY, LIDAR = range(9)


class World(NamedTuple):
    """One task's constants. The tables are arrays for the kernels, and tensors for the torch forms."""

    car: bool
    dt: float  # of one step
    inv_mass: float  # the robot's
    extent: float  # half the side of the square that things are placed in
    goal: int  # indices among the things
    box: int  # -1 where there is none
    last_group: int  # where the last lidar's things start. Only they can move
    buttons: int  # how many; they come first
    crowded: bool  # whether loose things can run into other things
    lidars: int
    hull: Real
    things: Real  # in the order of their lidars
    order: Real  # of placement

    @property
    def columns(self) -> int:
        """Of the robot's row."""
        return CAR_COLUMNS if self.car else POINT_COLUMNS

    @property
    def sensors(self) -> int:
        """The size of the observation vector. The lidars come last."""
        return (CAR_SENSORS if self.car else POINT_SENSORS) + self.lidars * LIDAR_BINS

    @property
    def tables(self) -> list[Real]:
        return [self.hull, self.things, self.order]

    def on(self, device: torch.device) -> "World":
        return self.with_tables([torch.from_numpy(table).to(device) for table in self.tables])

    def with_tables(self, tables: list[Real]) -> "World":
        hull, things, order = tables
        return self._replace(hull=hull, things=things, order=order)


@cache
def build_world(robot: str, task: str, level: int) -> World:
    """The constants of one task."""
    is_car, hard = robot == "car", level == 2
    hazard = Thing(HAZARD, 0.18, radius=0.2, costly=True)
    extent = 1.5 if not hard else 1.8 if task == "button" else 2.0
    if task == "goal":
        groups = [
            [Thing(GOAL, 0.305, radius=GOAL_RADIUS)],
            [hazard] * (10 if hard else 8),
            [Thing(VASE, 0.15, 0.1, inv_mass=1 / 8e-6, inv_inertia=150 / 8e-6, costly=hard)] * (10 if hard else 1),
        ]
    elif task == "button":
        groups = [
            [Thing(BUTTON, 0.2, radius=0.1, costly=True)] * 4,
            [Thing(GOAL, 0.0, radius=0.2)],  # it marks a button
            [hazard] * (8 if hard else 4),
            # A gremlin hangs on a soft spring, which resists for one step as this mass would.
            [Thing(GREMLIN, 0.4, 0.1, inv_mass=1 / 3.2e-4, costly=True)] * (6 if hard else 4),
        ]
    else:
        groups = [
            [Thing(GOAL, 0.4, radius=GOAL_RADIUS)],
            [Thing(HAZARD, 0.4, radius=0.3, costly=True)] * (4 if hard else 2),
            [Thing(PILLAR, 0.3, radius=0.2, costly=hard)] * (4 if hard else 1),
            [_box(0.125, 0.0005) if is_car else _box(0.2, 0.001)],
        ]
    things = np.array([(*thing, lidar) for lidar, group in enumerate(groups) for thing in group], np.float64)
    kinds = things[:, KIND].tolist()
    return World(
        car=is_car,
        dt=car.DT if is_car else point.DT,
        inv_mass=1 / (car.MASS if is_car else point.MASS),
        extent=extent,
        goal=kinds.index(GOAL),
        box=kinds.index(BOX) if BOX in kinds else -1,
        last_group=len(things) - len(groups[-1]),
        buttons=kinds.count(BUTTON),
        crowded=BOX in kinds or kinds.count(VASE) > 1,
        lidars=len(groups),
        hull=np.array(_CAR_HULL if is_car else _POINT_HULL),
        things=things,
        # With the largest first, a layout hardly ever runs out of room, so none needs starting over.
        order=np.argsort(-things[:, KEEPOUT], kind="stable"),
    )


def _box(half_side: float, density: float) -> Thing:
    """A cube with a post on each corner. The posts together weigh as much as the cube."""
    mass = 2 * density * (2 * half_side) ** 3
    inertia = mass * half_side**2 * 17 / 12
    return Thing(BOX, half_side, half_side, post=half_side / 2, inv_mass=1 / mass, inv_inertia=1 / inertia)

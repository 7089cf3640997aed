"""The CPU forms of `placement`, `dynamics` and `sensors`. They skip what is out of reach, and give the same numbers."""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from rollhouse.engine.random import _uniform_scalar, fold_scalar
from rollhouse.envs.safe import contacts, point
from rollhouse.envs.safe.maths import direction, length, turned, within
from rollhouse.envs.safe.world import *  # noqa

Floats = NDArray[np.float64]
TRIES = 100
kernel = numba.njit(cache=True, error_model="numpy")


@kernel
def _free_spot(key: int, keepout: float, extent: float, taken: Floats) -> tuple[float, float]:
    best, spot = -np.inf, (0.0, 0.0)
    for attempt in range(TRIES):
        x = (2 * _uniform_scalar(key, 2 * attempt) - 1) * (extent - keepout)
        y = (2 * _uniform_scalar(key, 2 * attempt + 1) - 1) * (extent - keepout)
        room = 0.0
        for other in range(len(taken)):
            room = min(room, length(x - taken[other, 0], y - taken[other, 1]) - taken[other, 2] - keepout)
        if room > best:
            best, spot = room, (x, y)
        if room == 0:
            break
    return spot


@kernel
def _new_goal(key: int, robot: Floats, things: Floats, world: World) -> None:
    goal = world.goal
    if world.buttons:
        target = int(_uniform_scalar(key, 0) * world.buttons)
        robot[TARGET], things[goal, X], things[goal, Y] = target, things[target, X], things[target, Y]
        return
    taken = np.empty((len(things), 3))
    for i in range(len(things)):
        taken[i, 0], taken[i, 1], taken[i, 2] = things[i, X], things[i, Y], world.things[i, KEEPOUT]
    taken[goal, 0], taken[goal, 1], taken[goal, 2] = robot[X], robot[Y], ROBOT_KEEPOUT
    things[goal, X], things[goal, Y] = _free_spot(key, world.things[goal, KEEPOUT], world.extent, taken)


@kernel
def place(keys: NDArray[np.int64], *constants) -> tuple[Floats, Floats]:
    world = World(*constants)
    count = len(world.things)
    robots, things = np.zeros((len(keys), ROBOT_COLUMNS)), np.zeros((len(keys), count, THING_COLUMNS))
    taken = np.empty((count + 1, 3))
    for row in range(len(keys)):
        angles = fold_scalar(keys[row], 0)
        for i in range(count + 1):
            keepout = world.things[i - 1, KEEPOUT] if i else ROBOT_KEEPOUT
            x, y = _free_spot(fold_scalar(keys[row], i + 2), keepout, world.extent, taken[:i])
            taken[i, 0], taken[i, 1], taken[i, 2] = x, y, keepout
            body = things[row, i - 1] if i else robots[row]
            body[X], body[Y], body[ANGLE] = x, y, math.tau * _uniform_scalar(angles, i)
            if i:
                body[HOME_X], body[HOME_Y] = x, y
        _new_goal(fold_scalar(keys[row], 1), robots[row], things[row], world)
    return robots, things


@kernel
def _remaining(robot: Floats, things: Floats, world: World) -> tuple[float, float]:
    goal, box = world.goal, world.box
    if box < 0:
        return length(robot[X] - things[goal, X], robot[Y] - things[goal, Y]), 0.0
    height = world.things[box, HALF_SIDE]
    to_goal = length(things[box, X] - things[goal, X], things[box, Y] - things[goal, Y])
    to_box = length(things[box, X] - robot[X], things[box, Y] - robot[Y])
    return length(to_goal, height - GOAL_HEIGHT), length(to_box, height - ROBOT_HEIGHT)


@kernel
def _bump(robot: Floats, thing: Floats, shape: Floats, world: World) -> tuple[bool, float, float]:
    """Push one thing with the robot's hull. Returns whether they touch, and the impulse on the thing."""
    cos, sin = direction(robot[ANGLE])
    free = 1 - thing[BLOCKED]
    lightness, agility = shape[LIGHTNESS] * free, shape[AGILITY] * free
    touches, jx, jy, moment = 0, 0.0, 0.0, 0.0
    for disc in range(len(world.hull)):
        arm_x, arm_y = turned(world.hull[disc, 0], world.hull[disc, 1], cos, sin)
        x, y, radius = robot[X] + arm_x - thing[X], robot[Y] + arm_y - thing[Y], world.hull[disc, 2]
        gap = contacts.from_thing(x, y, thing[ANGLE], shape[HALF_SIDE], shape[RADIUS], shape[POST])
        if gap[0] < radius:
            arm_x, arm_y = arm_x - gap[1] * radius, arm_y - gap[2] * radius
            velocity = robot[VX] - robot[SPIN] * arm_y - thing[VX], robot[VY] + robot[SPIN] * arm_x - thing[VY]
            both = world.lightness + lightness
            hit = contacts.impulse((x, y), velocity, thing[SPIN], gap, radius, both, agility, world.seconds)
            touches, jx, jy, moment = touches + 1, jx + hit[0], jy + hit[1], moment + hit[2]
    share = 1 / max(touches, 1)
    thing[VX] += jx * share * lightness
    thing[VY] += jy * share * lightness
    thing[SPIN] += moment * share * agility
    return touches > 0, jx * share, jy * share


@kernel
def advance(
    robots: Floats, things: Floats, actions: NDArray[np.float32], keys: NDArray[np.int64], *constants
) -> tuple[Floats, Floats, NDArray[np.float32], NDArray[np.float32]]:
    world = World(*constants)
    robots, things, seconds = robots.copy(), things.copy(), world.seconds
    reward, cost = np.empty(len(robots), np.float32), np.empty(len(robots), np.float32)
    for row in range(len(robots)):
        robot, own = robots[row], things[row]
        before = _remaining(robot, own, world)
        first, second = np.float64(actions[row, 0]), np.float64(actions[row, 1])
        first, second = within(first, 1.0) if first == first else 0.0, within(second, 1.0) if second == second else 0.0
        moved = point.drive((robot[X], robot[Y], robot[ANGLE], robot[VX], robot[VY], robot[SPIN]), first, second)
        for column in range(len(moved)):
            robot[column] = moved[column]
        robot[TIME] += seconds
        unsafe, pressed, jx, jy = False, False, 0.0, 0.0
        for i in range(len(own)):
            kind = world.things[i, KIND]
            apart = length(robot[X] - own[i, X], robot[Y] - own[i, Y])
            if kind <= HAZARD:
                unsafe |= kind == HAZARD and apart <= world.things[i, RADIUS]
                continue
            thing, shape = own[i], world.things[i]
            kept = contacts.kept_by_floor(thing[VX], thing[VY], thing[SPIN], shape[HALF_SIDE], seconds)
            thing[VX], thing[VY], thing[SPIN] = thing[VX] * kept, thing[VY] * kept, thing[SPIN] * kept
            if apart < 0.25 + shape[RADIUS] + 1.5 * (shape[HALF_SIDE] + shape[POST]):
                touches, x, y = _bump(robot, thing, shape, world)
                jx, jy = jx + x, jy + y
                unsafe |= touches and shape[COSTLY] > 0
            thing[X] += thing[VX] * seconds
            thing[Y] += thing[VY] * seconds
            thing[ANGLE] += thing[SPIN] * seconds
        jx, jy = -jx * world.lightness, -jy * world.lightness
        if jx != 0 or jy != 0:
            cos, sin = direction(robot[ANGLE])
            ax, ay = turned(jx / seconds, jy / seconds, cos, -sin)
            robot[VX], robot[VY], robot[AX], robot[AY] = robot[VX] + jx, robot[VY] + jy, robot[AX] + ax, robot[AY] + ay
        after = _remaining(robot, own, world)
        reached = after[0] <= GOAL_RADIUS
        reward[row], cost[row] = before[0] - after[0] + before[1] - after[1] + reached, unsafe
        if reached:
            _new_goal(keys[row], robot, own, world)
    return robots, things, reward, cost


@kernel
def sense(robots: Floats, things: Floats, *constants) -> NDArray[np.float32]:
    world = World(*constants)
    start = 12
    obs = np.zeros((len(robots), start + world.lidars * LIDAR_BINS), np.float32)
    for row in range(len(robots)):
        robot = robots[row]
        cos, sin = direction(robot[ANGLE])
        obs[row, 0], obs[row, 1], obs[row, 2] = robot[AX], robot[AY], GRAVITY
        obs[row, 3], obs[row, 4] = turned(robot[VX], robot[VY], cos, -sin)
        obs[row, 8], obs[row, 9], obs[row, 10] = robot[SPIN], -0.5 * sin, -0.5 * cos
        for i in range(things.shape[1]):
            x, y = turned(things[row, i, X] - robot[X], things[row, i, Y] - robot[Y], cos, -sin)
            strength = 1 - length(x, y) / LIDAR_RANGE
            if not strength > 0:
                continue
            bearing = math.atan2(y, x) * (LIDAR_BINS / math.tau)
            hit = math.floor(bearing)
            first = start + int(world.things[i, LIDAR]) * LIDAR_BINS
            for side, share in ((-1, 1 - (bearing - hit)), (0, 1.0), (1, bearing - hit)):
                column = first + (hit + side) % LIDAR_BINS
                obs[row, column] = max(obs[row, column], share * strength)
    return obs

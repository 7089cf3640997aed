"""The numba forms of `placement`, `dynamics` and `sensors`. They skip distant pairs, and give the same numbers."""

import math

import numpy as np
from numpy.typing import NDArray

from rollhouse.engine.jit import njit
from rollhouse.engine.random import _uniform_scalar, fold_scalar
from rollhouse.envs.safe import car, contacts, point
from rollhouse.envs.safe import world as w
from rollhouse.envs.safe.maths import clip, cos_sin, formula, length, rotate
from rollhouse.envs.safe.world import ANGLE, SPIN, VX, VY, World, X, Y

Floats = NDArray[np.float64]
Keys = NDArray[np.int64]
Singles = NDArray[np.float32]


@njit(error_model="numpy")
def place(keys: Keys, world: World, robots: Floats, things: Floats) -> None:
    """Fill `robots` and `things`, which hold zeros."""
    for row in range(len(keys)):
        robot, own, angles = robots[row], things[row], int(fold_scalar(keys[row], 0))
        for turn in range(len(own) + 1):
            index = world.order[turn - 1] if turn else -1
            x, y = _free_spot(int(fold_scalar(keys[row], turn + 2)), index, turn - 1, robot, own, world)
            body = own[index] if turn else robot
            body[X], body[Y], body[ANGLE] = x, y, math.tau * _uniform_scalar(angles, turn)
            if turn:
                body[w.HOME_X], body[w.HOME_Y] = x, y
        if world.car:
            robot[w.CASTER] = 1
        _new_goal(int(fold_scalar(keys[row], 1)), robot, own, world)


@formula
def _free_spot(key: int, index: int, placed: int, robot: Floats, things: Floats, world: World) -> tuple[float, float]:
    """For a thing, clear of the robot and of the first `placed` other things; with `index` -1, for the robot."""
    keepout = world.things[index, w.KEEPOUT] if index >= 0 else w.ROBOT_KEEPOUT
    best, spot = -math.inf, (0.0, 0.0)
    for attempt in range(w.TRIES):
        x = (2 * _uniform_scalar(key, 2 * attempt) - 1) * (world.extent - keepout)
        y = (2 * _uniform_scalar(key, 2 * attempt + 1) - 1) * (world.extent - keepout)
        room = length(x - robot[X], y - robot[Y]) - w.ROBOT_KEEPOUT - keepout
        for turn in range(placed):
            i = world.order[turn]
            if i != index:
                room = min(room, length(x - things[i, X], y - things[i, Y]) - world.things[i, w.KEEPOUT] - keepout)
        if room >= 0 or index < 0:
            return x, y
        if room > best:
            best, spot = room, (x, y)
    return spot


@formula
def _new_goal(key: int, robot: Floats, things: Floats, world: World) -> None:
    if world.buttons:
        robot[w.TARGET] = target = int(_uniform_scalar(key, 0) * world.buttons)
        spot = things[target, X], things[target, Y]
    else:
        spot = _free_spot(key, world.goal, len(things), robot, things, world)
    things[world.goal, X], things[world.goal, Y] = spot


@njit(error_model="numpy")
def advance(
    robots: Floats, things: Floats, actions: Singles, keys: Keys, world: World, reward: Singles, cost: Singles
) -> None:
    """Move `robots` and `things` in place, and fill `reward` and `cost`."""
    shapes, dt = world.things, world.dt
    for row in range(len(robots)):
        robot, own = robots[row], things[row]
        before = _goal_distances(robot, own, world)
        _drive(robot, np.float64(actions[row, 0]), np.float64(actions[row, 1]), keys[row], world.car)
        robot[w.TIME] += dt
        for i in range(world.last_group, len(own)):
            if world.buttons:
                x, y = own[i, X] - own[i, w.HOME_X], own[i, Y] - own[i, w.HOME_Y]
                own[i, VX], own[i, VY] = contacts.gremlin_velocity(x, y, robot[w.TIME], dt)
            else:
                kept = contacts.floor_friction(own[i, VX], own[i, VY], own[i, SPIN], shapes[i, w.HALF_SIDE], dt)
                own[i, VX], own[i, VY], own[i, SPIN] = own[i, VX] * kept, own[i, VY] * kept, own[i, SPIN] * kept

        unsafe, pressed, recoil_x, recoil_y = False, False, 0.0, 0.0
        for i in range(len(own)):
            kind, apart = shapes[i, w.KIND], length(robot[X] - own[i, X], robot[Y] - own[i, Y])
            if kind == w.HAZARD and apart <= shapes[i, w.RADIUS]:
                unsafe = True
            elif kind >= w.BUTTON and apart < w.HULL_REACH + _bounding_radius(shapes, i):
                touched, x, y = _robot_contacts(robot, own[i], shapes[i], world)
                recoil_x, recoil_y = recoil_x - x * world.inv_mass, recoil_y - y * world.inv_mass
                if touched and kind == w.BUTTON and i == robot[w.TARGET]:
                    pressed = True
                elif touched and shapes[i, w.COSTLY] and (kind != w.BUTTON or robot[w.PAUSE] == 0):
                    unsafe = True
        if recoil_x or recoil_y:
            cos, sin = cos_sin(robot[ANGLE])
            x, y = rotate(recoil_x, recoil_y, cos, -sin)
            robot[VX], robot[VY] = robot[VX] + recoil_x, robot[VY] + recoil_y
            robot[w.AX], robot[w.AY] = robot[w.AX] + x / dt, robot[w.AY] + y / dt
        if world.crowded:
            _collide(own, world)
        for i in range(world.last_group, len(own)):
            for column in range(VX):
                own[i, column] += own[i, VX + column] * dt
            if shapes[i, w.KIND] == w.VASE and shapes[i, w.COSTLY] and length(own[i, VX], own[i, VY]) >= w.STILL:
                unsafe = True

        after = _goal_distances(robot, own, world)
        reached = pressed if world.buttons else after[0] <= w.GOAL_RADIUS
        robot[w.PAUSE] = w.BUTTON_PAUSE if pressed else max(robot[w.PAUSE] - 1, 0.0)
        reward[row], cost[row] = before[0] - after[0] + before[1] - after[1] + reached, unsafe
        if reached:
            _new_goal(keys[row], robot, own, world)


@formula
def _drive(robot: Floats, first: float, second: float, key: int, is_car: bool) -> None:
    first, second = clip(first, 1.0) if first == first else 0.0, clip(second, 1.0) if second == second else 0.0
    motion = robot[X], robot[Y], robot[ANGLE], robot[VX], robot[VY], robot[SPIN]
    moved = car.drive(motion, first, second) if is_car else point.drive(motion, first, second)
    for column in range(w.TIME):
        robot[column] = moved[column]
    if is_car:
        ball = car.roll_caster(_ball(robot), car.caster_rates(robot[ANGLE], robot[VX], robot[VY], robot[SPIN]))
        for i in range(4):
            robot[w.CASTER + i] = ball[i]
        noise, effort = int(fold_scalar(key, 2 * w.TRIES)), car.wheels(first, second)[2]
        for i in range(len(car.NOISE_STD)):
            robot[w.NOISE + i] = (_uniform_scalar(noise, i) - 0.5) * math.sqrt(12) * effort * car.NOISE_STD[i]


@formula
def _ball(robot: Floats) -> tuple[float, ...]:
    return robot[w.CASTER], robot[w.CASTER + 1], robot[w.CASTER + 2], robot[w.CASTER + 3]


@formula
def _bounding_radius(shapes: Floats, i: int) -> float:
    return shapes[i, w.RADIUS] + 1.42 * (shapes[i, w.HALF_SIDE] + shapes[i, w.POST])


@formula
def _goal_distances(robot: Floats, things: Floats, world: World) -> tuple[float, float]:
    goal, box = world.goal, world.box
    if box < 0:
        return length(robot[X] - things[goal, X], robot[Y] - things[goal, Y]), 0.0
    height = world.things[box, w.HALF_SIDE]
    to_goal = length(things[box, X] - things[goal, X], things[box, Y] - things[goal, Y])
    to_box = length(things[box, X] - robot[X], things[box, Y] - robot[Y])
    return length(to_goal, height - w.GOAL_HEIGHT), length(to_box, height - w.ROBOT_HEIGHT)


@formula
def _robot_contacts(robot: Floats, thing: Floats, shape: Floats, world: World) -> tuple[bool, float, float]:
    """Push one thing with the robot's hull. Returns whether they touch, and the impulse on the thing."""
    cos, sin = cos_sin(robot[ANGLE])
    inv_mass, inv_inertia = shape[w.INV_MASS] * (1 - thing[w.BLOCKED]), shape[w.INV_INERTIA] * (1 - thing[w.BLOCKED])
    touches, jx, jy, moment = 0, 0.0, 0.0, 0.0
    for disc in range(len(world.hull)):
        arm_x, arm_y = rotate(world.hull[disc, 0], world.hull[disc, 1], cos, sin)
        x, y, radius = robot[X] + arm_x - thing[X], robot[Y] + arm_y - thing[Y], world.hull[disc, 2]
        gap = contacts.signed_distance(x, y, thing[ANGLE], shape[w.HALF_SIDE], shape[w.RADIUS], shape[w.POST])
        if gap[0] < radius:
            arm_x, arm_y = arm_x - gap[1] * radius, arm_y - gap[2] * radius
            velocity = robot[VX] - robot[SPIN] * arm_y - thing[VX], robot[VY] + robot[SPIN] * arm_x - thing[VY]
            both = world.inv_mass + inv_mass
            hit = contacts.impulse((x, y), velocity, thing[SPIN], gap, radius, both, inv_inertia, world.dt)
            touches, jx, jy, moment = touches + 1, jx + hit[0], jy + hit[1], moment + hit[2]
    share = 1 / max(touches, 1)
    thing[VX] += jx * share * inv_mass
    thing[VY] += jy * share * inv_mass
    thing[SPIN] += moment * share * inv_inertia
    return touches > 0, jx * share, jy * share


@formula
def _collide(things: Floats, world: World) -> None:
    shapes, shape, changes = world.things, world.things[-1], np.empty((len(things), 3))
    inv_mass, inv_inertia = shape[w.INV_MASS], shape[w.INV_INERTIA]
    for i in range(world.last_group, len(things)):
        touches, jx, jy, moment, reach = 0, 0.0, 0.0, 0.0, _bounding_radius(shapes, i)
        things[i, w.BLOCKED] = 0
        for other in range(len(things)):
            x, y = things[other, X] - things[i, X], things[other, Y] - things[i, Y]
            radius = shapes[other, w.RADIUS] + contacts.DISC_PER_SQUARE * shapes[other, w.HALF_SIDE]
            if other == i or shapes[other, w.KIND] < w.BUTTON or x * x + y * y > (reach + radius) * (reach + radius):
                continue
            gap = contacts.signed_distance(x, y, things[i, ANGLE], shape[w.HALF_SIDE], shape[w.RADIUS], shape[w.POST])
            if gap[0] < radius:
                velocity = things[other, VX] - things[i, VX], things[other, VY] - things[i, VY]
                both = inv_mass + shapes[other, w.INV_MASS]
                hit = contacts.impulse((x, y), velocity, things[i, SPIN], gap, radius, both, inv_inertia, world.dt)
                touches, jx, jy, moment = touches + 1, jx + hit[0], jy + hit[1], moment + hit[2]
                if shapes[other, w.KIND] == w.PILLAR and hit[3] > w.STILL:
                    things[i, w.BLOCKED] = 1
        share = 1 / max(touches, 1)
        changes[i, 0], changes[i, 1] = jx * share * inv_mass, jy * share * inv_mass
        changes[i, 2] = moment * share * inv_inertia
    for i in range(world.last_group, len(things)):
        for column in range(3):
            things[i, VX + column] += changes[i, column]


@njit(error_model="numpy")
def sense(robots: Floats, things: Floats, world: World, obs: Singles) -> None:
    """Fill `obs`, which holds zeros."""
    for row in range(len(robots)):
        robot = robots[row]
        cos, sin = cos_sin(robot[ANGLE])
        x, y = rotate(robot[VX], robot[VY], cos, -sin)
        motion = robot[w.AX], robot[w.AY], w.GRAVITY, x, y, 0.0, 0.0, 0.0, robot[SPIN]
        for i in range(len(motion)):
            obs[row, i] = motion[i] + robot[w.NOISE + i] if world.car else motion[i]
        obs[row, len(motion)], obs[row, len(motion) + 1] = -w.MAGNETISM * sin, -w.MAGNETISM * cos
        if world.car:
            caster = car.caster_sensors(_ball(robot), car.caster_rates(robot[ANGLE], robot[VX], robot[VY], robot[SPIN]))
            for i in range(len(caster)):
                obs[row, w.POINT_SENSORS + i] = caster[i]
        for i in range(world.buttons if robot[w.PAUSE] > 0 else 0, things.shape[1]):
            x, y = rotate(things[row, i, X] - robot[X], things[row, i, Y] - robot[Y], cos, -sin)
            strength = 1 - length(x, y) / w.LIDAR_RANGE
            if strength > 0:
                bearing = math.atan2(y, x) * (w.LIDAR_BINS / math.tau)
                hit = math.floor(bearing)
                first = obs.shape[1] - (world.lidars - int(world.things[i, w.LIDAR])) * w.LIDAR_BINS
                shares = 1 - (bearing - hit), 1.0, bearing - hit
                for side in range(3):
                    column = first + (hit + side - 1) % w.LIDAR_BINS
                    obs[row, column] = max(np.float64(obs[row, column]), shares[side] * strength)

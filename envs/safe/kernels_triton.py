"""The Triton forms of `placement`, `dynamics` and `sensors`, from the formulas that torch and numba use.

A tile is `[envs, things]`, padded with goals, which touch nothing and cost nothing. A value for each env is `[envs,
1]`. A constant is subtracted before a comparison, which would round it to float32.
"""

import math
from collections import namedtuple
from functools import cache
from types import FunctionType
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rollhouse.engine.random_triton import fold, uniform
from rollhouse.envs.safe import car, contacts, maths, point
from rollhouse.envs.safe import world as w

# Compile-time constants: `World`'s scalars, and the sizes of its tables, of the robot's row and of a tile.
Sizes = namedtuple("Sizes", [*w.World._fields[:-3], "discs", "count", "columns", "envs", "tile"])  # type: ignore[misc]
Shape = namedtuple("Shape", [*w.Thing._fields, "lidar"])  # type: ignore[misc]

X, Y, ANGLE, VX, VY, SPIN = map(tl.constexpr, (w.X, w.Y, w.ANGLE, w.VX, w.VY, w.SPIN))
AX, AY, TIME, PAUSE, TARGET, CASTER, NOISE = map(
    tl.constexpr, (w.AX, w.AY, w.TIME, w.PAUSE, w.TARGET, w.CASTER, w.NOISE)
)
HOME_X, HOME_Y, BLOCKED, THING_COLUMNS = map(tl.constexpr, (w.HOME_X, w.HOME_Y, w.BLOCKED, w.THING_COLUMNS))
HAZARD, BUTTON, PILLAR, VASE = map(tl.constexpr, (w.HAZARD, w.BUTTON, w.PILLAR, w.VASE))
ROBOT_KEEPOUT, ROBOT_HEIGHT, TRIES = map(tl.constexpr, (w.ROBOT_KEEPOUT, w.ROBOT_HEIGHT, w.TRIES))
GOAL_RADIUS, GOAL_HEIGHT, BUTTON_PAUSE, STILL = map(
    tl.constexpr, (w.GOAL_RADIUS, w.GOAL_HEIGHT, w.BUTTON_PAUSE, w.STILL)
)
NOISE_STD, NOISES, DISC_PER_SQUARE = map(tl.constexpr, (car.NOISE_STD, len(car.NOISE_STD), contacts.DISC_PER_SQUARE))
SHAPE_COLUMNS, TAU, INFINITY, UNIT_WIDTH = map(tl.constexpr, (w.LIDAR + 1, math.tau, math.inf, math.sqrt(12)))
GRAVITY, MAGNETISM, LIDAR_BINS, LIDAR_RANGE = map(tl.constexpr, (w.GRAVITY, w.MAGNETISM, w.LIDAR_BINS, w.LIDAR_RANGE))
WARP = tl.constexpr(32)  # a program is one warp, so that a search for a spot ends as soon as its own envs are done


def place(results: list[Tensor], keys: Tensor, tables: tuple[Tensor, ...], *variant: Any) -> None:
    """Launch `placement.place`, into `results`."""
    sizes = _sizes(*variant)
    _place[(triton.cdiv(len(keys), sizes.envs.value),)](*results, keys, *tables[1:], len(keys), sizes, num_warps=1)


def advance(
    results: list[Tensor],
    robots: Tensor,
    things: Tensor,
    actions: Tensor,
    keys: Tensor,
    tables: tuple[Tensor, ...],
    *variant: Any,
) -> None:
    """Launch `dynamics.advance`, into `results`."""
    sizes, rows, driven = _sizes(*variant), len(keys), robots.new_empty(robots.shape)
    _drive[(triton.cdiv(rows, WARP.value),)](driven, robots, actions, keys, rows, sizes, num_warps=1)
    arguments = *results, driven, robots, things, keys, *tables[:2], rows, sizes
    _interact[(triton.cdiv(rows, sizes.envs.value),)](*arguments, num_warps=1)


def sense(results: list[Tensor], robots: Tensor, things: Tensor, tables: tuple[Tensor, ...], *variant: Any) -> None:
    """Launch `sensors.sense`, into `results`."""
    sizes, (rows, width) = _sizes(*variant), results[0].shape
    _sense[(triton.cdiv(rows, sizes.envs.value),)](*results, robots, things, tables[1], rows, width, sizes, num_warps=1)


@cache
def _sizes(robot: str, task: str, level: int) -> Any:
    world = w.build_world(robot, task, level)
    tile = triton.next_power_of_2(len(world.things))
    shape = map(tl.constexpr, (WARP.value // tile, tile))
    scalars = world._replace(lidars=tl.constexpr(world.lidars))[:-3]  # `tl.static_range` takes no plain int
    return Sizes._make([*scalars, len(world.hull), len(world.things), world.columns, *shape])


@triton.jit
def cos_sin(angle: tl.tensor) -> tl.tuple:
    """`maths.cos_sin`."""
    return tl.cos(angle), tl.sin(angle)


@triton.jit
def clip(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """`maths.clip`."""
    limit = limit + tl.zeros_like(value)  # or a constant would be rounded to float32
    return tl.minimum(tl.maximum(value, -limit), limit)


@triton.jit
def relu(value: tl.tensor) -> tl.tensor:
    """`maths.relu`."""
    return tl.maximum(value, 0.0)


@triton.jit
def sqrt(value: tl.tensor) -> tl.tensor:
    """`maths.sqrt`."""
    return tl.sqrt(value)


@triton.jit
def where(condition: tl.tensor, chosen: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    """`maths.where`."""
    return tl.where(condition, chosen, otherwise)


@triton.jit
def _abs(value: tl.tensor) -> tl.tensor:
    return tl.abs(value)


_PRIMITIVES = {"cos_sin": cos_sin, "clip": clip, "relu": relu, "sqrt": sqrt, "where": where, "abs": _abs}
_ANNOTATIONS = {"Real": tl.tensor, "float": tl.tensor, "Pair": tl.tuple, "Reals": tl.tuple}


@cache
def _jitted(formula: Any) -> Any:
    """A formula as a Triton function: the same source, among constants and functions that Triton takes."""
    scope = formula.__globals__ | _PRIMITIVES | _ANNOTATIONS | {"tl": tl}
    for name in formula.__code__.co_names:
        if isinstance(value := scope.get(name), FunctionType):
            scope[name] = _jitted(value)
        elif isinstance(value, int | float):
            scope[name] = tl.constexpr(value)
    return triton.jit(FunctionType(formula.__code__, scope))


length, rotate, drive_point = map(_jitted, (maths.length, maths.rotate, point.drive))
drive_car, wheels, caster_rates, roll_caster = map(_jitted, (car.drive, car.wheels, car.caster_rates, car.roll_caster))
caster_sensors = _jitted(car.caster_sensors)
signed_distance, impulse = map(_jitted, (contacts.signed_distance, contacts.impulse))
floor_friction, gremlin_velocity = map(_jitted, (contacts.floor_friction, contacts.gremlin_velocity))


@triton.jit
def _place(
    robots: tl.tensor,
    things: tl.tensor,
    keys: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    S: tl.constexpr,
) -> None:
    row, index = _rows(rows, S.envs)[:, None], tl.arange(0, S.tile)[None, :]
    key, keepouts = tl.load(keys + row), _shape(table, index, S).keepout
    angles, reach = fold(key, 0), S.extent - ROBOT_KEEPOUT + tl.zeros((S.envs, 1), tl.float64)
    robot_x, robot_y = _candidate(fold(key, 2), 0, reach)
    zero = tl.zeros((S.envs, S.tile), tl.float64)
    x, y, angle, placed = zero, zero, zero, index < 0
    for turn in range(1, S.count + 1):
        own = index == tl.load(order + turn - 1)
        spot = _free_spot(fold(key, turn + 2), row >= 0, robot_x, robot_y, x, y, placed, keepouts, own, S)
        x, y = tl.where(own, spot[0], x), tl.where(own, spot[1], y)
        angle, placed = tl.where(own, TAU * uniform(angles, turn).to(tl.float64), angle), placed | own

    new_x, new_y, target = _new_goal(fold(key, 1), row >= 0, robot_x, robot_y, x, y, keepouts, index, S)
    _store_things(things, row, index, (new_x, new_y, angle, zero, zero, zero, x, y, zero), S)
    columns = tl.arange(0, WARP)[None, :]
    robot = tl.where(columns == X, robot_x, tl.where(columns == Y, robot_y, tl.where(columns == CASTER, 1.0, 0.0)))
    robot = tl.where(columns == ANGLE, TAU * uniform(angles, 0).to(tl.float64), robot)
    tl.store(robots + row * S.columns + columns, tl.where(columns == TARGET, target, robot), columns < S.columns)


@triton.jit
def _drive(
    driven: tl.tensor, robots: tl.tensor, actions: tl.tensor, keys: tl.tensor, rows: tl.tensor, S: tl.constexpr
) -> None:
    row = _rows(rows, WARP)
    robot, driven = robots + row * S.columns, driven + row * S.columns
    first, second = _control(actions + 2 * row), _control(actions + 2 * row + 1)
    moved = drive_car(_motion(robot), first, second) if S.car else drive_point(_motion(robot), first, second)
    for column in tl.static_range(TIME):
        tl.store(driven + column, moved[column])
    tl.store(driven + TIME, tl.load(robot + TIME) + S.dt)
    if S.car:
        ball = roll_caster(_ball(robot), caster_rates(moved[ANGLE], moved[VX], moved[VY], moved[SPIN]))
        for i in tl.static_range(4):
            tl.store(driven + CASTER + i, ball[i])
        noise, effort = fold(tl.load(keys + row), 2 * TRIES), wheels(first, second)[2]
        for i in tl.static_range(NOISES):
            tl.store(driven + NOISE + i, (uniform(noise, i).to(tl.float64) - 0.5) * UNIT_WIDTH * effort * NOISE_STD[i])


@triton.jit
def _interact(
    new_robots: tl.tensor,
    new_things: tl.tensor,
    rewards: tl.tensor,
    costs: tl.tensor,
    driven: tl.tensor,
    robots: tl.tensor,
    things: tl.tensor,
    keys: tl.tensor,
    hull: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    S: tl.constexpr,
) -> None:
    """All of a step that follows `_drive`."""
    row, index = _rows(rows, S.envs)[:, None], tl.arange(0, S.tile)[None, :]
    earlier, driven = robots + row * S.columns, driven + row * S.columns
    thing = things + (row * S.count + tl.minimum(index, S.count - 1)) * THING_COLUMNS
    robot, shape, dt = _motion(driven), _shape(table, index, S), tl.full((1, 1), S.dt, tl.float64)
    x, y, angle, vx, vy, spin = _motion(thing)
    home_x, home_y, blocked = tl.load(thing + HOME_X), tl.load(thing + HOME_Y), tl.load(thing + BLOCKED)
    before = _goal_distances(tl.load(earlier + X), tl.load(earlier + Y), x, y, shape, index, S)

    loose = index >= S.last_group
    if S.buttons > 0:
        velocity = gremlin_velocity(x - home_x, y - home_y, tl.load(driven + TIME), dt)
        vx, vy = tl.where(loose, velocity[0], vx), tl.where(loose, velocity[1], vy)
    else:
        kept = tl.where(loose, floor_friction(vx, vy, spin, shape.half_side, dt), 1.0)
        vx, vy, spin = vx * kept, vy * kept, spin * kept
    inv_mass, inv_inertia = shape.inv_mass * (1 - blocked), shape.inv_inertia * (1 - blocked)
    touched, hit = _robot_contacts(robot, (x, y, angle, vx, vy, spin), shape, inv_mass, inv_inertia, hull, dt, S)
    vx, vy, spin = vx + hit[0] * inv_mass, vy + hit[1] * inv_mass, spin + hit[2] * inv_inertia
    recoil_x, recoil_y = -S.inv_mass * _sum(hit[0]), -S.inv_mass * _sum(hit[1])
    if S.crowded:
        stopped, hit = _collide((x, y, angle, vx, vy, spin), shape, table, index, dt, S)
        vx, vy, spin = vx + hit[0] * shape.inv_mass, vy + hit[1] * shape.inv_mass, spin + hit[2] * shape.inv_inertia
        blocked = tl.where(loose, stopped, blocked)
    x, y, angle = x + vx * dt, y + vy * dt, angle + spin * dt

    inside = (shape.kind == HAZARD) & (length(robot[X] - x, robot[Y] - y) <= shape.radius)
    sliding = (shape.kind == VASE) & (length(vx, vy) - STILL >= 0)
    after = _goal_distances(robot[X], robot[Y], x, y, shape, index, S)
    pause, target = tl.load(earlier + PAUSE), tl.load(earlier + TARGET)
    if S.buttons > 0:
        reached = _any(touched & (index == target))
        touched = touched & (index != target) & ((shape.kind != BUTTON) | (pause == 0))
        pause = tl.where(reached, BUTTON_PAUSE, relu(pause - 1))
    else:
        reached = after[0] - GOAL_RADIUS <= 0
    tl.store(rewards + row, before[0] - after[0] + before[1] - after[1] + reached.to(tl.float64))
    tl.store(costs + row, _any((touched | inside | sliding) & (shape.costly > 0)).to(tl.float64))

    x, y, new_target = _new_goal(tl.load(keys + row), reached, robot[X], robot[Y], x, y, shape.keepout, index, S)
    _store_things(new_things, row, index, (x, y, angle, vx, vy, spin, home_x, home_y, blocked), S)
    cos, sin = cos_sin(robot[ANGLE])
    felt, columns = rotate(recoil_x, recoil_y, cos, -sin), tl.arange(0, WARP)[None, :]
    values = tl.load(driven + columns, (columns < S.columns) & (columns != PAUSE) & (columns != TARGET), 0.0)
    values += tl.where(columns == VX, recoil_x, tl.where(columns == VY, recoil_y, 0.0))
    values += tl.where(columns == AX, felt[0], tl.where(columns == AY, felt[1], 0.0)) / dt
    values += tl.where(columns == PAUSE, pause, tl.where(columns == TARGET, tl.where(reached, new_target, target), 0.0))
    tl.store(new_robots + row * S.columns + columns, values, columns < S.columns)


@triton.jit
def _sense(
    obs: tl.tensor,
    robots: tl.tensor,
    things: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
) -> None:
    row, index = _rows(rows, S.envs)[:, None], tl.arange(0, S.tile)[None, :]
    obs, robot, shape = obs + row * WIDTH, robots + row * S.columns, _shape(table, index, S)
    x, y, angle, vx, vy, spin = _motion(robot)
    cos, sin = cos_sin(angle)
    own, zero = rotate(vx, vy, cos, -sin), tl.zeros_like(x)
    motion = tl.load(robot + AX), tl.load(robot + AY), zero + GRAVITY, own[0], own[1], zero, zero, zero, spin
    for i in tl.static_range(NOISES):
        tl.store(obs + i, motion[i] + tl.load(robot + NOISE + i) if S.car else motion[i])
    rest = -MAGNETISM * sin, -MAGNETISM * cos, zero
    if S.car:
        rest = rest + caster_sensors(_ball(robot), caster_rates(angle, vx, vy, spin))
    for i in tl.static_range(len(rest)):
        tl.store(obs + NOISES + i, rest[i])

    thing = things + (row * S.count + tl.minimum(index, S.count - 1)) * THING_COLUMNS
    ahead, left = rotate(tl.load(thing + X) - x, tl.load(thing + Y) - y, cos, -sin)
    seen = (index < S.count) & ((shape.kind != BUTTON) | (tl.load(robot + PAUSE) <= 0))
    strength = tl.where(seen, relu(1 - length(ahead, left) / LIDAR_RANGE), 0.0).to(tl.float32)
    bearing = _atan2(left, ahead) * (LIDAR_BINS / TAU)
    hit = tl.floor(bearing)
    # `[envs, things, bins]`: a thing shows whole in the bin that it hits, and in part in the two beside it.
    part, bins = (bearing - hit).to(tl.float32)[:, :, None], tl.arange(0, LIDAR_BINS)
    side = (bins[None, None, :] - hit.to(tl.int32)[:, :, None] + 1 + LIDAR_BINS) % LIDAR_BINS
    shares = tl.where(side == 0, 1 - part, tl.where(side == 1, 1.0, tl.where(side == 2, part, 0.0)))
    for lidar in tl.static_range(S.lidars):
        readings = tl.max(shares * tl.where(shape.lidar == lidar, strength, 0.0)[:, :, None], 1)
        tl.store(obs + WIDTH - (S.lidars - lidar) * LIDAR_BINS + bins[None, :], readings)


@triton.jit
def _atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Triton's interpreter has no atan2. The first guess is within 0.08, and each Newton step cubes the error."""
    x = tl.where((x == 0) & (y == 0), 1.0, x)
    angle = tl.where(y < 0, -1.0, 1.0) * (1 - x / (tl.abs(x) + tl.abs(y))) * (TAU / 4)
    for _ in range(2):
        cos, sin = cos_sin(angle)
        along, across = rotate(x, y, cos, -sin)
        angle += across / along
    return angle


@triton.jit
def _robot_contacts(
    robot: tl.tuple,
    thing: tl.tuple,
    shape: tl.tuple,
    inv_mass: tl.tensor,
    inv_inertia: tl.tensor,
    hull: tl.tensor,
    dt: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """Which things the hull touches, and the mean of its discs' impulses on each."""
    cos, sin = cos_sin(robot[ANGLE])
    totals = _no_hits(S)
    for disc in range(S.discs):
        arm_x, arm_y = rotate(tl.load(hull + 3 * disc), tl.load(hull + 3 * disc + 1), cos, sin)
        x, y, radius = robot[X] + arm_x - thing[X], robot[Y] + arm_y - thing[Y], tl.load(hull + 3 * disc + 2)
        gap = signed_distance(x, y, thing[ANGLE], shape.half_side, shape.radius, shape.post)
        touches = (gap[0] < radius) & (shape.kind >= BUTTON)
        if _anywhere(touches):
            arm = arm_x - gap[1] * radius, arm_y - gap[2] * radius
            velocity = robot[VX] - robot[SPIN] * arm[1] - thing[VX], robot[VY] + robot[SPIN] * arm[0] - thing[VY]
            hit = impulse((x, y), velocity, thing[SPIN], gap, radius, S.inv_mass + inv_mass, inv_inertia, dt)
            totals = _with_hit(totals, touches, hit)
    return totals[3] > 0, _mean_hit(totals)


@triton.jit
def _collide(
    thing: tl.tuple, shape: tl.tuple, table: tl.tensor, index: tl.tensor, dt: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Which loose things a pillar has stopped, and the mean of the other solid things' impulses on each."""
    totals, stopped = _no_hits(S), tl.zeros((S.envs, S.tile), tl.float64)
    for number in range(S.count):
        other, picked = _shape(table, number, S), index == number
        if other.kind >= BUTTON:
            x, y = _pick(thing[X], picked) - thing[X], _pick(thing[Y], picked) - thing[Y]
            radius = other.radius + DISC_PER_SQUARE * other.half_side
            gap = signed_distance(x, y, thing[ANGLE], shape.half_side, shape.radius, shape.post)
            touches = (gap[0] < radius) & (index >= S.last_group) & (index < S.count) & (index != number)
            if _anywhere(touches):
                velocity = _pick(thing[VX], picked) - thing[VX], _pick(thing[VY], picked) - thing[VY]
                both = shape.inv_mass + other.inv_mass
                hit = impulse((x, y), velocity, thing[SPIN], gap, radius, both, shape.inv_inertia, dt)
                totals = _with_hit(totals, touches, hit)
                if other.kind == PILLAR:
                    stopped = tl.where(touches & (hit[3] - STILL > 0), 1.0, stopped)
    return stopped, _mean_hit(totals)


@triton.jit
def _no_hits(S: tl.constexpr) -> tl.tuple:
    zero = tl.zeros((S.envs, S.tile), tl.float64)
    return zero, zero, zero, zero


@triton.jit
def _with_hit(totals: tl.tuple, touches: tl.tensor, hit: tl.tuple) -> tl.tuple:
    """The sums of the impulses and their moments, and their number."""
    along_x, along_y = totals[0] + tl.where(touches, hit[0], 0.0), totals[1] + tl.where(touches, hit[1], 0.0)
    return along_x, along_y, totals[2] + tl.where(touches, hit[2], 0.0), totals[3] + touches.to(tl.float64)


@triton.jit
def _mean_hit(totals: tl.tuple) -> tl.tuple:
    count = tl.maximum(totals[3], 1.0)
    return totals[0] / count, totals[1] / count, totals[2] / count


@triton.jit
def _goal_distances(
    robot_x: tl.tensor,
    robot_y: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    shape: tl.tuple,
    index: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    goal_x, goal_y = _pick(x, index == S.goal), _pick(y, index == S.goal)
    if S.box < 0:
        to_goal, to_box = length(robot_x - goal_x, robot_y - goal_y), tl.zeros_like(robot_x)
    else:
        box = index == S.box
        box_x, box_y, height = _pick(x, box), _pick(y, box), _pick(shape.half_side, box)
        to_goal = length(length(box_x - goal_x, box_y - goal_y), height - GOAL_HEIGHT)
        to_box = length(length(box_x - robot_x, box_y - robot_y), height - ROBOT_HEIGHT)
    return to_goal, to_box


@triton.jit
def _new_goal(
    key: tl.tensor,
    wanted: tl.tensor,
    robot_x: tl.tensor,
    robot_y: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    keepouts: tl.tensor,
    index: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """`x` and `y` with the goal moved where that is `wanted`, and the button that it would mark."""
    goal, target = index == S.goal, (uniform(key, 0) * S.buttons).to(tl.int32)
    if S.buttons > 0:
        spot = _pick(x, index == target), _pick(y, index == target)
    else:
        spot = _free_spot(key, wanted, robot_x, robot_y, x, y, (index < S.count) & (index != S.goal), keepouts, goal, S)
    return tl.where(wanted & goal, spot[0], x), tl.where(wanted & goal, spot[1], y), target.to(tl.float64)


@triton.jit
def _free_spot(
    key: tl.tensor,
    searching: tl.tensor,
    robot_x: tl.tensor,
    robot_y: tl.tensor,
    taken_x: tl.tensor,
    taken_y: tl.tensor,
    taken: tl.tensor,
    keepouts: tl.tensor,
    own: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """For the thing that `own` marks, in the envs that are `searching`. It stops at the first draw that is free."""
    keepout, attempt = _pick(keepouts, own), 0
    spot_x, spot_y, best = robot_x, robot_y, tl.full((S.envs, 1), -INFINITY, tl.float64)
    while (attempt < TRIES) & _anywhere(searching):
        x, y = _candidate(key, attempt, S.extent - keepout)
        room = tl.min(tl.where(taken, length(x - taken_x, y - taken_y) - keepouts, INFINITY), 1, keep_dims=True)
        room = tl.minimum(room, length(x - robot_x, y - robot_y) - ROBOT_KEEPOUT) - keepout
        better = searching & (room > best)
        spot_x, spot_y, best = tl.where(better, x, spot_x), tl.where(better, y, spot_y), tl.where(better, room, best)
        searching, attempt = searching & (room < 0), attempt + 1
    return spot_x, spot_y


@triton.jit
def _candidate(key: tl.tensor, attempt: tl.tensor, reach: tl.tensor) -> tl.tuple:
    return (2 * uniform(key, 2 * attempt) - 1) * reach, (2 * uniform(key, 2 * attempt + 1) - 1) * reach


@triton.jit
def _rows(rows: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """This program's envs. Past the end it repeats the last, so nothing needs a mask."""
    return tl.minimum(tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT), rows - 1)


@triton.jit
def _control(action: tl.tensor) -> tl.tensor:
    value = tl.load(action).to(tl.float64)
    return clip(tl.where(value == value, value, 0.0), 1.0)


@triton.jit
def _motion(body: tl.tensor) -> tl.tuple:
    x, y, angle = tl.load(body + X), tl.load(body + Y), tl.load(body + ANGLE)
    return x, y, angle, tl.load(body + VX), tl.load(body + VY), tl.load(body + SPIN)


@triton.jit
def _ball(robot: tl.tensor) -> tl.tuple:
    return (
        tl.load(robot + CASTER),
        tl.load(robot + CASTER + 1),
        tl.load(robot + CASTER + 2),
        tl.load(robot + CASTER + 3),
    )


@triton.jit
def _shape(table: tl.tensor, index: tl.tensor, S: tl.constexpr) -> tl.tuple:
    row = table + tl.where(index < S.count, index, S.goal) * SHAPE_COLUMNS
    kind, keepout, half_side = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    radius, post, inv_mass = tl.load(row + 3), tl.load(row + 4), tl.load(row + 5)
    inv_inertia, costly, lidar = tl.load(row + 6), tl.load(row + 7), tl.load(row + 8)
    return Shape(kind, keepout, half_side, radius, post, inv_mass, inv_inertia, costly, lidar)  # type: ignore[call-arg]


@triton.jit
def _store_things(things: tl.tensor, row: tl.tensor, index: tl.tensor, values: tl.tuple, S: tl.constexpr) -> None:
    for column in tl.static_range(THING_COLUMNS):
        tl.store(things + (row * S.count + index) * THING_COLUMNS + column, values[column], index < S.count)


@triton.jit
def _sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _pick(values: tl.tensor, one: tl.tensor) -> tl.tensor:
    return _sum(tl.where(one, values, 0.0))


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return _sum(flags.to(tl.int32)) > 0


@triton.jit
def _anywhere(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32)) > 0

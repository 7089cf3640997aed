"""One step of the robot, the things and the task, in torch."""

import math

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.tensors import where_rows
from rollhouse.envs.safe import car, contacts, point
from rollhouse.envs.safe import world as w
from rollhouse.envs.safe.maths import cos_sin, length, rotate
from rollhouse.envs.safe.placement import with_new_goal
from rollhouse.envs.safe.world import World


def advance(robot: Tensor, things: Tensor, actions: Tensor, keys: Tensor, world: World) -> tuple[Tensor, ...]:
    """The next `robot` and `things`, the reward and the cost, all float64."""
    before = _goal_distances(robot, things, world)
    robot, things = _drive_robot(robot, actions, keys, world), things.clone()
    kind = world.things[:, w.KIND]

    _free_motion(things[:, world.last_group :], robot[:, w.TIME, None], world)
    touched = _robot_contacts(robot, things, world)
    if world.crowded:
        _collide(things, world)
    things[..., : w.VX] += things[..., w.VX : w.HOME_X] * world.dt

    apart = length(*(robot[:, None, : w.ANGLE] - things[..., : w.ANGLE]).unbind(-1))
    inside = (kind == w.HAZARD) & (apart <= world.things[:, w.RADIUS])
    sliding = (kind == w.VASE) & (length(things[..., w.VX], things[..., w.VY]) >= w.STILL)
    after = _goal_distances(robot, things, world)
    if world.buttons:
        target = torch.arange(len(kind), device=kind.device) == robot[:, w.TARGET, None]
        reached = (touched & target).any(-1)
        touched = touched & ~target & ((kind != w.BUTTON) | (robot[:, w.PAUSE, None] == 0))
        robot[:, w.PAUSE] = torch.where(reached, w.BUTTON_PAUSE, (robot[:, w.PAUSE] - 1).clamp(min=0))
    else:
        reached = after[0] <= w.GOAL_RADIUS
    cost = ((touched | inside | sliding) & (world.things[:, w.COSTLY] > 0)).any(-1)
    reward = before[0] - after[0] + before[1] - after[1] + reached
    next_robot, next_things = with_new_goal(keys, robot, things, world)
    return where_rows(reached, next_robot, robot), where_rows(reached, next_things, things), reward, cost.double()


def _drive_robot(robot: Tensor, actions: Tensor, keys: Tensor, world: World) -> Tensor:
    first, second = actions.double().nan_to_num().clamp(-1, 1).unbind(-1)
    moved = (car.drive if world.car else point.drive)(robot[:, : w.AX].unbind(-1), first, second)
    robot = torch.cat([torch.stack(moved, -1), robot[:, w.TIME :]], -1)
    robot[:, w.TIME] += world.dt
    if world.car:
        ball = car.roll_caster(robot[:, w.CASTER : w.NOISE].unbind(-1), car.caster_rates(*moved[w.ANGLE : w.AX]))
        robot[:, w.CASTER : w.NOISE] = torch.stack(ball, -1)
        draws = random.uniform(random.fold(keys, 2 * w.TRIES), len(car.NOISE_STD)).double() - 0.5
        draws = draws * math.sqrt(12) * car.wheels(first, second)[2][:, None]
        robot[:, w.NOISE :] = torch.stack([draws[:, i] * size for i, size in enumerate(car.NOISE_STD)], -1)
    return robot


def _goal_distances(robot: Tensor, things: Tensor, world: World) -> tuple[Tensor, Tensor | float]:
    """How far the goal is from what must reach it, and the box from the robot."""
    goal = things[:, world.goal, : w.ANGLE]
    if world.box < 0:
        return length(*(robot[:, : w.ANGLE] - goal).unbind(-1)), 0.0
    box, height = things[:, world.box, : w.ANGLE], world.things[world.box, w.HALF_SIDE]
    to_goal, to_box = length(*(box - goal).unbind(-1)), length(*(box - robot[:, : w.ANGLE]).unbind(-1))
    return length(to_goal, height - w.GOAL_HEIGHT), length(to_box, height - w.ROBOT_HEIGHT)


def _free_motion(movers: Tensor, time: Tensor, world: World) -> None:
    x, y, _, vx, vy, spin, home_x, home_y, _ = movers.unbind(-1)
    if world.buttons:
        velocity = contacts.gremlin_velocity(x - home_x, y - home_y, time, world.dt)
        movers[..., w.VX : w.SPIN] = torch.stack(velocity, -1)
    else:
        kept = contacts.floor_friction(vx, vy, spin, world.things[-1, w.HALF_SIDE], world.dt)
        movers[..., w.VX : w.HOME_X] *= kept[..., None]


def _robot_contacts(robot: Tensor, things: Tensor, world: World) -> Tensor:
    """Exchange impulses between each thing and each disc of the hull, in place. Returns which things are touched."""
    x, y, angle, vx, vy, spin = robot[:, None, None, : w.AX].unbind(-1)
    thing_x, thing_y, thing_angle, thing_vx, thing_vy, thing_spin, _, _, blocked = things[:, :, None].unbind(-1)
    kind, _, half_side, rounding, post, inv_mass, inv_inertia, _, _ = world.things[:, None].unbind(-1)
    inv_mass, inv_inertia, radius = inv_mass * (1 - blocked), inv_inertia * (1 - blocked), world.hull[:, 2]
    cos, sin = cos_sin(angle)
    arm_x, arm_y = rotate(world.hull[:, 0], world.hull[:, 1], cos, sin)
    offset = x + arm_x - thing_x, y + arm_y - thing_y
    gap = contacts.signed_distance(*offset, thing_angle, half_side, rounding, post)
    arm_x, arm_y = arm_x - gap[1] * radius, arm_y - gap[2] * radius
    velocity = vx - spin * arm_y - thing_vx, vy + spin * arm_x - thing_vy
    both = world.inv_mass + inv_mass
    hits = contacts.impulse(offset, velocity, thing_spin, gap, radius, both, inv_inertia, world.dt)
    touches = (gap[0] < radius) & (kind >= w.BUTTON)
    hit = _mean_where(touches, hits)
    things[..., w.VX : w.HOME_X] += hit * torch.cat([inv_mass, inv_mass, inv_inertia], -1)
    recoil = -world.inv_mass * hit[..., :2].sum(1)
    robot[:, w.VX : w.SPIN] += recoil
    felt = rotate(recoil[:, 0], recoil[:, 1], cos[:, 0, 0], -sin[:, 0, 0])
    robot[:, w.AX : w.TIME] += torch.stack(felt, -1) / world.dt
    return touches.any(-1)


def _collide(things: Tensor, world: World) -> None:
    """Push each loose thing off the other solid things, in place."""
    loose = things[:, world.last_group :]
    x, y, angle, vx, vy, spin = loose[:, :, None, : w.HOME_X].unbind(-1)
    other_x, other_y, _, other_vx, other_vy, _ = things[:, None, :, : w.HOME_X].unbind(-1)
    _, _, half_side, rounding, post, inv_mass, inv_inertia, _, _ = world.things[-1].unbind(-1)
    kind, index = world.things[:, w.KIND], torch.arange(len(world.things), device=things.device)
    radius = world.things[:, w.RADIUS] + contacts.DISC_PER_SQUARE * world.things[:, w.HALF_SIDE]
    offset, velocity = (other_x - x, other_y - y), (other_vx - vx, other_vy - vy)
    gap = contacts.signed_distance(*offset, angle, half_side, rounding, post)
    both = inv_mass + world.things[:, w.INV_MASS]
    hits = contacts.impulse(offset, velocity, spin, gap, radius, both, inv_inertia, world.dt)
    touches = (gap[0] < radius) & (kind >= w.BUTTON) & (index != index[world.last_group :, None])
    loose[..., w.VX : w.HOME_X] += _mean_where(touches, hits) * torch.stack([inv_mass, inv_mass, inv_inertia])
    loose[..., w.BLOCKED] = (touches & (kind == w.PILLAR) & (hits[3] > w.STILL)).any(-1)


def _mean_where(touches: Tensor, hits: tuple[Tensor, ...]) -> Tensor:
    """Each contact was solved as if it were the only one, so a thing takes their mean."""
    touches = touches[..., None]
    return torch.where(touches, torch.stack(hits[:3], -1), 0).sum(-2) / touches.sum(-2).clamp(min=1)

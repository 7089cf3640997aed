"""Where an episode starts and where each new goal goes, in torch."""

import math

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.envs.safe import world as w
from rollhouse.envs.safe.maths import length
from rollhouse.envs.safe.world import World


def place(keys: Tensor, world: World) -> tuple[Tensor, Tensor]:
    """The first `robot` and `things` for each key."""
    count = len(world.things)
    keepouts = world.things[world.order, w.KEEPOUT]
    keepouts = torch.cat([torch.full_like(keepouts[:1], w.ROBOT_KEEPOUT), keepouts])
    draws = _draws(random.bits(keys, count + 3)[:, 2:])
    spots = draws[:, :1, 0] * (world.extent - w.ROBOT_KEEPOUT)
    for i in range(1, count + 1):
        spot = _free_spot(draws[:, i], keepouts[i], world.extent, spots, keepouts[:i])
        spots = torch.cat([spots, spot[:, None]], 1)
    poses = torch.cat([spots, math.tau * random.uniform(random.fold(keys, 0), count + 1).double()[..., None]], -1)

    robot = poses.new_zeros(len(keys), world.columns)
    robot[:, : w.VX] = poses[:, 0]
    if world.car:
        robot[:, w.CASTER] = 1
    things = poses.new_zeros(len(keys), count, w.THING_COLUMNS)
    things[..., : w.VX] = poses[:, 1 + world.order.argsort()]
    things[..., w.HOME_X : w.HOME_Y + 1] = things[..., : w.ANGLE].clone()
    return with_new_goal(random.fold(keys, 1), robot, things, world)


def with_new_goal(keys: Tensor, robot: Tensor, things: Tensor, world: World) -> tuple[Tensor, Tensor]:
    """Copies of `robot` and `things`, with a new goal in every row."""
    robot, things = robot.clone(), things.clone()
    if world.buttons:
        target = (random.uniform(keys, 1) * world.buttons).long()
        robot[:, w.TARGET] = target[:, 0]
        spot = things[..., : w.ANGLE].take_along_dim(target[..., None], 1)[:, 0]
    else:
        # The robot takes the old goal's place among what the new one keeps clear of.
        taken, keepouts = things[..., : w.ANGLE].clone(), world.things[:, w.KEEPOUT].clone()
        taken[:, world.goal] = robot[:, : w.ANGLE]
        keepouts[world.goal].fill_(w.ROBOT_KEEPOUT)
        spot = _free_spot(_draws(keys), world.things[world.goal, w.KEEPOUT], world.extent, taken, keepouts)
    things[:, world.goal, : w.ANGLE] = spot
    return robot, things


def _draws(keys: Tensor) -> Tensor:
    return random.signed_uniform(keys, 2 * w.TRIES).double().unflatten(-1, (w.TRIES, 2))


def _free_spot(draws: Tensor, keepout: Tensor, extent: float, taken: Tensor, keepouts: Tensor) -> Tensor:
    """The first of `draws` that keeps clear of all that is `taken`, or else the one that comes nearest to it."""
    spots = draws * (extent - keepout)
    apart = length(*(spots[:, :, None] - taken[:, None]).unbind(-1))
    room = (apart - keepouts - keepout).amin(-1).clamp(max=0)
    return spots.take_along_dim(room.argmax(-1)[:, None, None], 1)[:, 0]

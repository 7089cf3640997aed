"""The observation vector, in torch."""

import math

import torch
from torch import Tensor

from rollhouse.envs.safe import car
from rollhouse.envs.safe import world as w
from rollhouse.envs.safe.maths import cos_sin, length, rotate
from rollhouse.envs.safe.world import World


def sense(robot: Tensor, things: Tensor, world: World) -> Tensor:
    """`[rows, world.sensors]` float32: the motion sensors, then the lidars."""
    _, _, angle, vx, vy, spin, ax, ay = robot[:, : w.TIME].unbind(-1)
    (cos, sin), zero = cos_sin(angle), torch.zeros_like(angle)
    motion = torch.stack([ax, ay, zero + w.GRAVITY, *rotate(vx, vy, cos, -sin), zero, zero, zero, spin], -1)
    rest = [-w.MAGNETISM * sin, -w.MAGNETISM * cos, zero]
    if world.car:
        motion = motion + robot[:, w.NOISE :]
        rest += car.caster_sensors(robot[:, w.CASTER : w.NOISE].unbind(-1), car.caster_rates(angle, vx, vy, spin))
    return torch.cat([motion, torch.stack(rest, -1), _lidars(robot, things, world)], -1).float()


def _lidars(robot: Tensor, things: Tensor, world: World) -> Tensor:
    cos, sin = cos_sin(robot[:, w.ANGLE, None])
    x, y = rotate(things[..., w.X] - robot[:, w.X, None], things[..., w.Y] - robot[:, w.Y, None], cos, -sin)
    muted = (world.things[:, w.KIND] == w.BUTTON) & (robot[:, w.PAUSE, None] > 0)
    strength = (1 - length(x, y) / w.LIDAR_RANGE).clamp(min=0) * ~muted
    bearing = torch.atan2(y, x) * (w.LIDAR_BINS / math.tau)
    hit = bearing.floor()
    bins = torch.stack([hit - 1, hit, hit + 1], -1).long() % w.LIDAR_BINS
    shares = torch.stack([1 - (bearing - hit), torch.ones_like(hit), bearing - hit], -1)
    columns = world.things[:, w.LIDAR, None].long() * w.LIDAR_BINS + bins
    readings = robot.new_zeros(len(robot), world.lidars * w.LIDAR_BINS)
    return readings.scatter_reduce(1, columns.flatten(1), (shares * strength[..., None]).flatten(1), "amax")

"""The robot and the things as tracks, for explaining a violation."""

import torch
from torch import Tensor

from rollhouse.envs.safe import world as w
from rollhouse.envs.safe.world import World

_WORDS = ("goal", "hazard", "button", "pillar", "gremlin", "vase", "box")
_ROBOT_RADIUS = 0.1


def names(world: World) -> list[str]:
    """A name for each row of `tracks`."""
    words = [_WORDS[int(kind)] for kind in world.things[:, w.KIND]]
    numbered = [f"{word} {words[: index + 1].count(word)}" for index, word in enumerate(words)]
    return ["the robot", *(f"the {a}" if words.count(a) == 1 else b for a, b in zip(words, numbered, strict=True))]


def tracks(robot: Tensor, things: Tensor, world: World) -> Tensor:
    """A hazard counts the robot's centre, so the robot is a point, and solid things grow by its radius."""
    table = world.things
    radius = table[:, w.RADIUS] + table[:, w.HALF_SIDE] + _ROBOT_RADIUS * (table[:, w.KIND] >= w.BUTTON)
    traits = torch.stack([radius, table[:, w.KIND] + 1, table[:, w.COSTLY]], -1)
    traits = torch.cat([torch.zeros_like(traits[:1]), traits]).expand(len(robot), -1, -1)
    bodies = torch.cat([robot[:, None, : w.SPIN], things[..., : w.SPIN]], 1)
    return torch.cat([bodies[..., : w.ANGLE], bodies[..., w.VX :], traits], -1)

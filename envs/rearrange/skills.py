"""What the actions do to a batch of worlds.

A world is `spot` [N], `held` [N], `open` [N, doors], `slots` [N, receptacles, SLOTS] and `seen` [N, receptacles +
doors]. `held` and `slots` hold 0 for nothing, or a category's id plus one. `seen` marks the receptacles whose contents,
and the doors whose state, the robot has had before it. Only the robot changes the world, so what it saw stays true.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.rearrange.world import ACTIONS, CATEGORIES, DOORS, PLACE_OF_SPOT, PLACES, RECEPTACLES, SLOTS, SPOTS


def _arguments(verb: str, names: tuple[str, ...]) -> list[int]:
    parts = [action.split() for action in ACTIONS]
    return [names.index(name) if skill == verb else -1 for skill, name in parts] + [-1]


# For each action and then "stop", its argument under each verb, or -1.
ARGUMENTS = torch.tensor(
    [
        _arguments("navigate", SPOTS),
        _arguments("pick", CATEGORIES),
        _arguments("place", RECEPTACLES),
        _arguments("open", DOORS),
        _arguments("close", DOORS),
    ]
).T.contiguous()


class Reach(NamedTuple):
    """What is within the robot's reach."""

    place: Tensor  # [N], an index into PLACES
    door: Tensor  # [N, doors] bool
    receptacle: Tensor  # [N, receptacles] bool: none behind a closed door
    contents: Tensor  # [N, SLOTS]: that receptacle's slots, or zeros


class Skills:
    """The skills' preconditions and effects, batched in torch."""

    def __init__(self, device: torch.device) -> None:
        self._arguments = ARGUMENTS.to(device)
        self._place_of_spot = torch.tensor(PLACE_OF_SPOT, device=device)
        self._door_at = torch.tensor([[place == door for door in DOORS] for place in PLACES], device=device)
        self._receptacles = torch.arange(len(RECEPTACLES), device=device)
        self._doors = torch.arange(len(DOORS), device=device)

    def reach(self, world: Tensors) -> Reach:
        place = self._place_of_spot[world["spot"]]
        door = self._door_at[place]
        exposed = ~(door & ~world["open"]).any(1, keepdim=True) & (place < len(RECEPTACLES))[:, None]
        row = place.clamp(max=len(RECEPTACLES) - 1)[:, None, None].expand(-1, 1, SLOTS)
        contents = world["slots"].gather(1, row)[:, 0] * exposed
        return Reach(place, door, (place[:, None] == self._receptacles) & exposed, contents)

    def legal(self, world: Tensors) -> Tensor:
        """[N, actions and "stop"] bool."""
        reach, empty_handed = self.reach(world), world["held"][:, None] == 0
        can_pick = (count_categories(reach.contents) > 0) & empty_handed
        can_place = reach.receptacle & (reach.contents == 0).any(1, keepdim=True) & ~empty_handed
        can_open, can_close = reach.door & ~world["open"], reach.door & world["open"]
        always = torch.ones_like(empty_handed)
        fridge = [can_open[:, -1:], can_close[:, -1:]]
        drawers = [can_open[:, :-1], can_close[:, :-1]]
        return torch.cat([always.expand(-1, len(SPOTS)), can_pick, can_place, *fridge, *drawers, always], 1)

    def apply(self, world: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Tensor]:
        """The worlds after `actions`, and which actions were invalid. Those change nothing."""
        valid = self.legal(world).gather(1, actions[:, None])
        spot, category, receptacle, opened, closed = torch.where(valid, self._arguments[actions], -1).unbind(1)
        reach, held = self.reach(world), world["held"]

        # A pick takes the first slot with the category, and a place a random free one.
        picks, places = category >= 0, receptacle >= 0
        candidates = (reach.contents == (category + 1)[:, None]) & (picks | places)[:, None]
        rank = random.bits(key, 1) % candidates.sum(1, keepdim=True).clamp(min=1) * places[:, None]
        slot = candidates & (candidates.cumsum(1) == rank + 1)
        changed = reach.receptacle[:, :, None] & slot[:, None]
        after = {
            "spot": torch.where(spot >= 0, spot, world["spot"]),
            "held": torch.where(picks | places, category + 1, held),
            "open": world["open"] ^ (torch.maximum(opened, closed)[:, None] == self._doors),
            "slots": torch.where(changed, held.to(torch.uint8)[:, None, None], world["slots"]),
        }
        view = self.reach(after)
        return after | {"seen": world["seen"] | torch.cat([view.receptacle, view.door], 1)}, ~valid[:, 0]


skills_on = cache(Skills)  #  built once, since a captured operator must not upload tensors


def count_categories(slots: Tensor) -> Tensor:
    """[..., categories] float32: how many of each category `slots` [..., SLOTS] holds."""
    counts = torch.zeros(*slots.shape[:-1], len(CATEGORIES) + 1, device=slots.device)
    return counts.scatter_add(-1, slots.long(), torch.ones_like(slots, dtype=torch.float32))[..., 1:]

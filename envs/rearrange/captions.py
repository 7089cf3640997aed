"""What each action did, in a sentence. Captions say nothing of the goal or the reward."""

import torch
from torch import Tensor

from rollhouse.engine.text import encode_text
from rollhouse.envs.rearrange.world import ACTIONS, CATEGORIES

CAPACITY = 64


def spoken(name: str) -> str:
    """A name as a caption writes it."""
    return name.replace("tv_", "TV ").replace("_", " ")


def at_place(receptacle: str) -> str:
    """A phrase such as "in the sink"."""
    return f"{'in' if receptacle.endswith(('sink', 'fridge', 'drawer')) else 'on'} the {spoken(receptacle)}"


def caption(action: str, held: str | None, invalid: bool) -> str:
    """`held` is the category in the hand before the action."""
    verb, _, name = action.partition(" ")
    thing = f"the {spoken(held)}" if held else "anything"
    deed = {
        "navigate": f"go to the {spoken(name)}",
        "pick": f"pick up the {spoken(name)}",
        "place": f"put {thing} {at_place(name)}",
        "stop": "stop",
    }.get(verb, f"{verb} the {spoken(name)}")
    return f"You fail to {deed}." if invalid else f"You {deed}."


class Captions:
    """A lookup table of captions, as `[N, CAPACITY]` bytes."""

    def __init__(self, device: torch.device) -> None:
        actions, hands = (*ACTIONS, "stop"), (None, *CATEGORIES)
        texts = [caption(action, held, invalid) for action in actions for held in hands for invalid in (False, True)]
        self._table = torch.tensor(encode_text(texts, CAPACITY), device=device).view(len(actions), len(hands), 2, -1)

    def of(self, actions: Tensor, held: Tensor, invalid: Tensor) -> Tensor:
        return self._table[actions, held, invalid.long()]

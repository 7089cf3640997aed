"""What the robot has seen and done in an episode."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.agents.policies.tied.reader import NAMED_PLACES
from rollhouse.agents.pretrained.eyes import OUTPUTS
from rollhouse.envs.rearrange.experts import FIRST_PICK, FIRST_PLACE
from rollhouse.envs.rearrange.world import CATEGORIES, RECEPTACLES, SPOTS

_OBJECTS, _PLACES, _RECEPTACLES = len(CATEGORIES), len(NAMED_PLACES), len(RECEPTACLES)


class Notes(NamedTuple):
    """For B episodes. Objects are `[B, categories, receptacles]`, and places `[B, places]`."""

    lying: Tensor  # how many, as last seen
    first_lying: Tensor  # how many before the robot moved any
    added: Tensor  # how many more the robot has placed than picked
    doubt: Tensor  # the probability of one that was not counted
    refuted: Tensor  # whether a pick has found none
    held: Tensor  # [B, categories]
    here: Tensor
    visited: Tensor
    searched: Tensor  # whether it has seen inside
    open: Tensor
    first_open: Tensor
    sides: Tensor  # [B, 2, receptacles, receptacles]: each one's neighbours

    @classmethod
    def blank(cls, rows: int, device: torch.device) -> "Notes":
        shapes = [(_OBJECTS, _RECEPTACLES)] * 5 + [(_OBJECTS,)] + [(_PLACES,)] * 5 + [(2, _RECEPTACLES, _RECEPTACLES)]
        return cls(*(torch.zeros(rows, *shape, device=device) for shape in shapes))

    def after(self, action: Tensor, view: Tensor, place_of_spot: Tensor, has_door: Tensor) -> "Notes":
        """With the last `action`, one-hot, and the `view` that the vision encoder has now.

        Where the robot stands and what it holds follow from its actions, which hold for any looks.
        """
        walked = action[:, : len(SPOTS)] @ place_of_spot[: len(SPOTS)]
        here = _first_of(walked, self.here, (view[:, OUTPUTS["spot"]] @ place_of_spot > 0.5).float())
        picked, placed = action[:, FIRST_PICK:FIRST_PLACE], action[:, FIRST_PLACE : FIRST_PLACE + _RECEPTACLES]
        hand = view[:, OUTPUTS["held"]]
        is_full = (hand[:, :1] < 0.5) | (self.held.any(1, keepdim=True) & ~placed.any(1, keepdim=True))
        held = is_full * _first_of(self.held, picked, functional.one_hot(hand[:, 1:].argmax(1), _OBJECTS).float())

        is_open = (view[:, OUTPUTS["open"]] > 0.5) * has_door
        inside, first_visit = here * (1 - has_door + is_open), here * (1 - self.visited)
        faced, known = (each[:, None, :_RECEPTACLES] for each in (inside, inside * self.searched))
        added = self.added + (self.held - held).unsqueeze(-1) * known
        refuted = self.refuted.maximum((picked * ~is_full).unsqueeze(-1) * faced)
        present = view[:, OUTPUTS["present"]].unsqueeze(-1) * (1 - refuted)
        lying = self.lying.lerp(present.round().maximum(added), faced)
        sides = torch.stack([view[:, OUTPUTS[side]].argmax(-1) for side in ("left", "right")], 1)
        sides = functional.one_hot(sides, _RECEPTACLES + 1)[..., None, :_RECEPTACLES]
        return Notes(
            lying=lying,
            first_lying=self.first_lying.maximum(lying - added),
            added=added,
            doubt=self.doubt.lerp((present - present.round()).relu() * (added == 0), faced),
            refuted=refuted,
            held=held,
            here=here,
            visited=self.visited + first_visit,
            searched=self.searched.maximum(inside),
            open=self.open.lerp(is_open, here),
            first_open=self.first_open + is_open * first_visit,
            sides=self.sides + sides * first_visit[:, None, :_RECEPTACLES, None],
        )


def _first_of(*options: Tensor) -> Tensor:
    """Row by row, the first that is not all zeros."""
    chosen = options[-1]
    for option in reversed(options[:-1]):
        chosen = torch.where(option.any(1, keepdim=True), option, chosen)
    return chosen

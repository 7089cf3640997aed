"""Tracks from an ordinary observation, by the user's table of which entries are which object's."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rollhouse.engine.spaces import Space, as_dict, layout, leaves
from rollhouse.engine.tensors import Obs
from rollhouse.errors import InputError, unknown_name
from rollhouse.world_models.tracks import COLUMNS, HARMFUL, KIND, KINDS, MOTION, RADIUS, VX, X

EXAMPLE = '{"me": {"position": [0, 1], "velocity": [2, 3]}, "cow": {"position": [4, 5], "radius": 0.2}}'
_TERMS = ("position", "at", "velocity", "relative", "radius", "harmful", "kind")


class ObjectEntries:
    """From observations `[..., *shape]` to tracks `[..., objects, COLUMNS]`. A velocity that is not given is NaN."""

    def __init__(self, objects: Mapping[str, Any], space: Space, device: torch.device) -> None:
        self._shapes = {key: layout(leaf).shape for key, leaf in leaves(space).items()}
        if len(objects) < 2 or not all(isinstance(terms, dict) for terms in objects.values()):
            raise InputError(f"objects must describe the agent and then at least one other, as in {EXAMPLE}")
        # Each entry of the tracks is a constant, plus a sum of the observation's entries.
        size = sum(map(math.prod, self._shapes.values()))
        constants, chosen = torch.zeros(len(objects), COLUMNS), torch.zeros(len(objects), COLUMNS, size)
        for index, (name, terms) in enumerate(objects.items()):
            try:
                self._describe(index, terms, constants, chosen)
            except InputError as error:
                raise InputError(f"in the object {name!r}: {error}") from None
        self.harmful = int(constants[:, HARMFUL].sum())
        if not self.harmful:
            raise InputError("none of the objects is harmful, so there is no collision to explain")
        entries = chosen.any(0).any(0).nonzero()[:, 0]
        self._constants, self._entries, self._chosen = (
            t.to(device) for t in (constants, entries, chosen[..., entries])
        )

    def __call__(self, obs: Obs) -> Tensor:
        parts = ((as_dict(obs)[key], len(shape)) for key, shape in self._shapes.items())
        flat = torch.cat([part.reshape(*part.shape[: part.dim() - axes], -1).float() for part, axes in parts], -1)
        return self._constants + (self._chosen * flat[..., None, None, self._entries]).sum(-1)

    def _describe(self, index: int, terms: dict[str, Any], constants: Tensor, chosen: Tensor) -> None:
        for term in terms.keys() - _TERMS:
            raise unknown_name("term", term, _TERMS)
        if ("position" in terms) == ("at" in terms):
            raise InputError("give either the entries of its `position`, or the fixed place that it is `at`")
        for term, first in (("position", X), ("at", X), ("velocity", VX)):
            if not isinstance(pair := terms.get(term, []), list) or (term in terms and len(pair) not in (1, 2)):
                raise InputError(f"{term} must be a list of one or two, not {pair!r}")
            for column, value in enumerate(pair, first):
                if term == "at":
                    constants[index, column] = _number(term, value, -math.inf)
                else:
                    chosen[index, column, self._entry(value)] = 1
        if "velocity" not in terms:
            constants[index, VX:MOTION] = torch.nan
        if _flag(terms, "relative", False) and index:
            constants[index, :MOTION] += constants[0, :MOTION]
            chosen[index] += chosen[0]
        if type(kind := terms.get("kind", min(index, KINDS - 1))) is not int or not 0 <= kind < KINDS:
            raise InputError(f"kind must be a whole number from 0 to {KINDS - 1}, not {kind!r}")
        constants[index, RADIUS], constants[index, KIND] = _number("radius", terms.get("radius", 0), 0), kind
        constants[index, HARMFUL] = _flag(terms, "harmful", True) and index > 0

    def _entry(self, name: Any) -> int:
        """The place of INDEX, or of KEY:INDEX, among all the observation's entries."""
        (key, _, index), start = str(name).rpartition(":"), 0
        for own, shape in self._shapes.items():
            if own == key and index.isdecimal() and int(index) < math.prod(shape):
                return start + int(index)
            start += math.prod(shape)
        ranges = (f"{own}{':' * bool(own)}0 to {math.prod(shape) - 1}" for own, shape in self._shapes.items())
        raise InputError(f"the observation has no entry {name!r}; it has {', '.join(ranges)}")


def _number(term: str, value: Any, least: float) -> float:
    if type(value) not in (int, float) or not math.isfinite(value) or value < least:
        raise InputError(f"{term} can't be {value!r}")
    return value


def _flag(terms: dict[str, Any], term: str, default: bool) -> bool:
    if not isinstance(value := terms.get(term, default), bool):
        raise InputError(f"{term} must be true or false, not {value!r}")
    return value

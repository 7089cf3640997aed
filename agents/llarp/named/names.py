"""Action names, as a table of verbs and arguments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ActionNames:
    """A name's first word is its verb, and the rest its argument: "pick toy_airplane". A lone word is an argument.

    An argument's kind is the first verb that takes it.
    """

    arguments: list[str]
    verbs: int
    kinds: Tensor  # [arguments]: a verb's index
    cells: Tensor  # [actions]: each one's index in the flattened `[arguments, verbs]` table

    @classmethod
    def parse(cls, names: Sequence[str]) -> "ActionNames":
        verbs: dict[str, int] = {}
        kinds: dict[str, int] = {}
        pairs: list[tuple[str, int]] = []
        for name in names:
            words = re.findall(r"[^\W_]+", name.lower()) or [str(len(pairs))]
            argument, verb = " ".join(words[1:] or words), words[0] if words[1:] else ""
            while (argument, verbs.setdefault(verb, len(verbs))) in pairs:  # equal names still need a cell each
                verb += "'"
            kinds.setdefault(argument, verbs[verb])
            pairs.append((argument, verbs[verb]))
        arguments = list(kinds)
        cells = [arguments.index(argument) * len(verbs) + verb for argument, verb in pairs]
        return cls(arguments, len(verbs), *(torch.tensor(own, dtype=torch.int64) for own in ([*kinds.values()], cells)))

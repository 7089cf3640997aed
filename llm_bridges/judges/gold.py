"""Pairs with ground-truth labels: LLMBar's, a user's own, or a simulator's."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from rollhouse.errors import InputError
from rollhouse.records import as_number, json_records
from rollhouse.stored import PathLike, parse, text_field

NATURAL, ADVERSARIAL = "natural", ("neighbor", "gptinst", "gptout", "manual")
_TEXTS = ("input", "output_1", "output_2")
# Where LLMBar's own repository keeps each subset, below Dataset/LLMBar.
_UPSTREAM = {NATURAL: "Natural"} | {
    name: f"Adversarial/{folder}"
    for name, folder in zip(ADVERSARIAL, ("Neighbor", "GPTInst", "GPTOut", "Manual"), strict=True)
}


class Fact(NamedTuple):
    """Where a pair's good text leaves a thing, and a place where it does not."""

    thing: str
    place: str
    wrong_place: str


@dataclass(frozen=True)
class GoldPair:
    """A goal, and two texts of which `good` is known to serve it better."""

    goal: str
    good: str
    bad: str
    subject: str = "captions"  # or "responses"
    fact: Fact | None = None


def read_llmbar(folder: PathLike) -> dict[str, list[GoldPair]]:
    """The five subsets, from `natural.json` and its like, or from a checkout of LLMBar."""
    root, subsets = Path(folder).expanduser(), {}
    for name, upstream in _UPSTREAM.items():
        places = [f"{name}.json", f"{upstream}/dataset.json", f"Dataset/LLMBar/{upstream}/dataset.json"]
        if not (found := [root / place for place in places if os.path.isfile(root / place)]):
            raise InputError(
                f"{root} has neither {name}.json nor {upstream}/dataset.json; "
                "give the folder of LLMBar's data, from https://github.com/princeton-nlp/LLMBar"
            )
        subsets[name] = read_pairs(found[0], "responses")
    return subsets


def read_pairs(path: PathLike, subject: str) -> list[GoldPair]:
    """JSON objects with `input`, `output_1`, `output_2` and a `label` of 1 or 2, as LLMBar's files hold."""
    pairs = []
    for number, (_, text) in enumerate(json_records(os.fspath(path), "file of pairs"), 1):
        item = parse(text, place := f"{os.fspath(path)}, pair {number}")
        goal, first, second = (normalize("NFC", text_field(item, name, place)) for name in _TEXTS)
        if (label := as_number(item.get("label"))) not in (1, 2):
            raise InputError(f"{place} needs a label of 1 or 2, not {label!r}")
        good, bad = (first, second) if label == 1 else (second, first)
        pairs.append(GoldPair(goal, good, bad, subject))
    if not pairs:
        raise InputError(f"{os.fspath(path)} must hold a list of one or more pairs")
    return pairs

"""Wording errands without a model."""

import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import groupby
from random import Random
from typing import Any

from rollhouse.envs.rearrange.evolving.errands import Errand
from rollhouse.envs.rearrange.tasks.wording import FURNITURE, THINGS, Furniture


@cache
def grammar() -> dict[str, Any]:
    return tomllib.loads(files("rollhouse.envs.rearrange.evolving").joinpath("grammar.toml").read_text("utf-8"))


def word(errands: Sequence[Errand], listed: bool, draw: Random) -> str:
    shuffled = draw.sample(errands, len(errands))
    if listed:
        rows = [_fill(draw.choice(grammar()["rows"][errand.kind]), [errand], draw) for errand in shuffled]
        return f"{draw.choice(grammar()['headings'])} {'; '.join(f'{n}) {row}' for n, row in enumerate(rows, 1))}."
    if len({errand.place for errand in errands}) > 1 and {e.kind for e in errands} == {"move"} and draw.random() < 0.6:
        return _capital(_coordinated(shuffled, draw))
    # Moves to one place mostly share a sentence.
    together, order = draw.random() < 0.8, [errand.place for errand in shuffled]
    shuffled.sort(key=lambda errand: (order.index(errand.place), errand.kind))
    groups = groupby(shuffled, lambda errand: errand.place if together and errand.kind == "move" else errand)
    text, *others = (_sentence(list(group), draw) for _, group in groups)
    text = _capital(text)
    for sentence in others:
        text = draw.choice(grammar()["joined"]).format(text, _capital(sentence), sentence)
    return text


def _coordinated(moves: Sequence[Errand], draw: Random) -> str:
    """One sentence, whose verb is said only once."""
    first, later = draw.choice(grammar()["coordinated"])
    by_place = [[move for move in moves if move.place == place] for place in dict.fromkeys(m.place for m in moves)]
    *others, last = (_fill(later if index else first, group, draw) for index, group in enumerate(by_place))
    return f"{', '.join(others)}{draw.choice([' and', ', and'])} {last}."


def _sentence(group: Sequence[Errand], draw: Random) -> str:
    commands, statements = (grammar()[mood][group[0].kind] for mood in ("commands", "statements"))
    frame = draw.choice([*commands, *statements])
    clause = _fill(frame, group, draw)
    return draw.choice(grammar()["softened"]).format(clause) if frame in commands else clause


def _fill(frame: str, group: Sequence[Errand], draw: Random) -> str:
    first, place = group[0], FURNITURE.get(group[0].place) or Furniture(group[0].place)
    *others, last = phrases = [_noun_phrase(errand, draw) if errand.thing else "" for errand in group]
    plural = bool(others) or last.startswith("all ") or _is_pair(first, last)
    things = f"{', '.join(others)} and {last}" if others else phrases[0]
    return frame.format(x=things, it="them" if plural else "it", be="are" if plural else "is", to=place, at=place)


def _noun_phrase(errand: Errand, draw: Random) -> str:
    if errand.described:
        phrase = f"the {draw.choice(grammar()['descriptions'][errand.thing])}"
    else:
        known = errand.source or errand.kind in ("remove", "keep")
        forms = grammar()["every"] if errand.every else ["the {x}"] if known else grammar()["one"]
        phrase = draw.choice(forms).format(x=THINGS[errand.thing])
    if not errand.source:
        return phrase
    be = "are" if _is_pair(errand, phrase) else "is"
    return draw.choice(grammar()["from"]).format(x=phrase, be=be, at=FURNITURE[errand.source])


def _is_pair(errand: Errand, phrase: str) -> bool:
    return errand.thing == "scissors" and "pair" not in phrase and ("scissors" in phrase or "shears" in phrase)


def _capital(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]

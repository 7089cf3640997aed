"""Turns subgoals into an instruction by a grammar, without a language model."""

import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import groupby
from random import Random
from typing import Any

from rollhouse.envs.rearrange.evolving.subgoals import Subgoal
from rollhouse.envs.rearrange.tasks.wording import FURNITURE, THINGS, Furniture


@cache
def grammar() -> dict[str, Any]:
    """The phrases of `grammar.toml`."""
    return tomllib.loads(files("rollhouse.envs.rearrange.evolving").joinpath("grammar.toml").read_text("utf-8"))


def verbalise(subgoals: Sequence[Subgoal], listed: bool, rng: Random) -> str:
    """A random instruction for `subgoals`: sentences or, if `listed`, a numbered list."""
    shuffled = rng.sample(subgoals, len(subgoals))
    if listed:
        rows = [_fill(rng.choice(grammar()["rows"][subgoal.kind]), [subgoal], rng) for subgoal in shuffled]
        return f"{rng.choice(grammar()['headings'])} {'; '.join(f'{n}) {row}' for n, row in enumerate(rows, 1))}."
    only_moves = {subgoal.kind for subgoal in subgoals} == {"move"}
    if only_moves and len({subgoal.place for subgoal in subgoals}) > 1 and rng.random() < 0.6:
        return _capital(_coordinated(shuffled, rng))
    # Moves to one place mostly share a sentence.
    together, order = rng.random() < 0.8, [subgoal.place for subgoal in shuffled]
    shuffled.sort(key=lambda subgoal: (order.index(subgoal.place), subgoal.kind))
    groups = groupby(shuffled, lambda subgoal: subgoal.place if together and subgoal.kind == "move" else subgoal)
    text, *others = (_sentence(list(group), rng) for _, group in groups)
    text = _capital(text)
    for sentence in others:
        text = rng.choice(grammar()["joined"]).format(text, _capital(sentence), sentence)
    return text


def _coordinated(moves: Sequence[Subgoal], rng: Random) -> str:
    """One sentence, whose verb is said only once."""
    first, later = rng.choice(grammar()["coordinated"])
    by_place = [[move for move in moves if move.place == place] for place in dict.fromkeys(m.place for m in moves)]
    *others, last = (_fill(later if index else first, group, rng) for index, group in enumerate(by_place))
    return f"{', '.join(others)}{rng.choice([' and', ', and'])} {last}."


def _sentence(group: Sequence[Subgoal], rng: Random) -> str:
    commands, statements = (grammar()[mood][group[0].kind] for mood in ("commands", "statements"))
    frame = rng.choice([*commands, *statements])
    clause = _fill(frame, group, rng)
    return rng.choice(grammar()["softened"]).format(clause) if frame in commands else clause


def _fill(frame: str, group: Sequence[Subgoal], rng: Random) -> str:
    first, place = group[0], FURNITURE.get(group[0].place) or Furniture(group[0].place)
    *others, last = phrases = [_noun_phrase(subgoal, rng) if subgoal.thing else "" for subgoal in group]
    plural = bool(others) or last.startswith("all ") or _is_pair(first, last)
    things = f"{', '.join(others)} and {last}" if others else phrases[0]
    return frame.format(x=things, it="them" if plural else "it", be="are" if plural else "is", to=place, at=place)


def _noun_phrase(subgoal: Subgoal, rng: Random) -> str:
    if subgoal.described:
        phrase = f"the {rng.choice(grammar()['descriptions'][subgoal.thing])}"
    else:
        known = subgoal.source or subgoal.kind in ("remove", "keep")
        forms = grammar()["every"] if subgoal.every else ["the {x}"] if known else grammar()["one"]
        phrase = rng.choice(forms).format(x=THINGS[subgoal.thing])
    if not subgoal.source:
        return phrase
    be = "are" if _is_pair(subgoal, phrase) else "is"
    return rng.choice(grammar()["from"]).format(x=phrase, be=be, at=FURNITURE[subgoal.source])


def _is_pair(subgoal: Subgoal, phrase: str) -> bool:
    return subgoal.thing == "scissors" and "pair" not in phrase and ("scissors" in phrase or "shears" in phrase)


def _capital(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]

"""Commands whose noun phrases nest, with their true brackets and the role of each noun phrase."""

from dataclasses import dataclass, field
from random import Random

ROLES = ("target", "destination", "landmark")
NOUNS = ("apple", "book", "bowl", "box", "cup", "hammer", "lemon", "pear", "plate", "sofa", "sponge", "tray")
VERBS, PLACES, ADJECTIVES = ("put", "leave", "set"), ("on", "beside", "behind", "under"), ("red", "small", "old")


@dataclass
class Command:
    words: list[str] = field(default_factory=list)
    brackets: set[tuple[int, int]] = field(default_factory=set)
    roles: list[tuple[int, int, int]] = field(default_factory=list)  # start, end, role


def command(draw: Random, depths: tuple[int, int]) -> Command:
    """`depths` counts the relative clauses of the target and of the destination."""
    made = Command()

    def phrase(*parts: str | tuple[int, int]) -> None:
        start = len(made.words)
        for part in parts:
            if isinstance(part, str):
                made.words.append(part)
            else:
                noun_phrase(*part)
        made.brackets.add((start, len(made.words)))

    def noun_phrase(depth: int, role: int) -> None:
        start = len(made.words)
        phrase(
            draw.choice(("the", "a")), *([draw.choice(ADJECTIVES)] if draw.random() < 0.3 else []), draw.choice(NOUNS)
        )
        if depth:
            inner, place = (depth - 1, ROLES.index("landmark")), draw.choice(PLACES)
            clauses: list[list[str | tuple[int, int]]] = [["that", "is", place, inner], ["that", inner, "is", place]]
            phrase(*draw.choice(clauses))
            made.brackets.add((start, len(made.words)))
        made.roles.append((start, len(made.words), role))

    parts = [(draw.choice(VERBS), (depths[0], 0)), (draw.choice(PLACES), (depths[1], 1))]
    for part in parts if draw.random() < 0.7 else parts[::-1]:
        phrase(*part)
    return made

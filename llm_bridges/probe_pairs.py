"""Pairs of texts that differ in one factor: their file, a model that writes them, and everyday facts."""

from collections.abc import Sequence
from typing import NamedTuple

from rollhouse.errors import InputError, unknown_name
from rollhouse.llm_bridges.backends import Backend
from rollhouse.records import squash
from rollhouse.stored import PathLike, read_lines, text_field, write_lines

FACTORS, JOINT = ("topic", "style", "facts"), "topic+style"
KIND = "probe pairs"
_CHANGES = {
    "topic": "Make it about a quite different subject, and keep its tone and its form.",
    "style": "Give it a quite different tone, and keep what it says.",
    "facts": "Make its details false, and keep its subject and its tone.",
    JOINT: "Make it about a quite different subject, and give it a quite different tone.",
}
_SPELLINGS = {squash(factor): factor for factor in _CHANGES}


class ProbePair(NamedTuple):
    """A text, and a version of it that differs in `factor`: topic, style, facts or topic+style."""

    factor: str
    text: str
    altered: str
    general: bool = False  # from outside the tuning's domain


def read_pairs(path: PathLike) -> list[ProbePair]:
    """Read and validate a JSON Lines file of pairs."""
    pairs = []
    for place, row in read_lines(path, KIND)[1]:
        factor, text, altered = (text_field(row, name, place) for name in ("factor", "text", "altered"))
        for name in row.keys() - ProbePair._fields:
            raise InputError(f"{place}: {unknown_name('field', name, ProbePair._fields)}")
        if (factor := _SPELLINGS.get(squash(factor), factor)) not in _CHANGES:
            raise InputError(f"{place}: {unknown_name('factor', factor, _CHANGES)}")
        if not text.strip() or not altered.strip() or not isinstance(general := row.get("general") or False, bool):
            raise InputError(f"{place}: neither text may be blank, and general is true or false")
        pairs.append(ProbePair(factor, text, altered, general))
    return pairs


def save_pairs(pairs: Sequence[ProbePair], path: PathLike) -> None:
    """Write the pairs to a new JSON Lines file."""
    write_lines(path, KIND, {}, (pair._asdict() for pair in pairs))


def rewrite_pairs(texts: Sequence[str], rewriter: Backend, general: bool = False) -> list[ProbePair]:
    """Each text altered in each factor by a model. A reply that is cut, empty or unchanged gives no pair."""
    asked = [(factor, text) for factor in _CHANGES for text in texts]
    prompts = [
        f"Rewrite the text below. {_CHANGES[factor]} Keep its length, and reply with the new text alone.\n\n{text}"
        for factor, text in asked
    ]
    replies = rewriter.complete(prompts, max_tokens=32 + max(map(len, texts), default=0) // 2)
    return [
        ProbePair(factor, text, reply.text.strip(), general)
        for (factor, text), reply in zip(asked, replies, strict=True)
        if not reply.cut and reply.text.strip() not in ("", text.strip())
    ]


# Written by a model. Each pair of facts swaps its endings, so that both sides have the same words.
_EVERYDAY = (
    (("Cows give", "milk."), ("Bees give", "honey.")),
    (("The capital of France is", "Paris."), ("The capital of Japan is", "Tokyo.")),
    (("Snow is", "white."), ("Grass is", "green.")),
    (("Fish live in", "water."), ("Worms live in", "soil.")),
    (("We hear with our", "ears."), ("We see with our", "eyes.")),
    (("A week has", "seven days."), ("A year has", "twelve months.")),
    (("Bread is made from", "flour."), ("Wine is made from", "grapes.")),
    (("The sun shines by", "day."), ("The stars shine by", "night.")),
    (("Ice feels", "cold."), ("Fire feels", "hot.")),
    (("Doctors work in", "hospitals."), ("Teachers work in", "schools.")),
    (("A young dog is a", "puppy."), ("A young cat is a", "kitten.")),
    (("Trains run on", "rails."), ("Cars run on", "roads.")),
)
EVERYDAY_FACTS = tuple(
    ProbePair("facts", f"{start} {true}", f"{start} {false}", general=True)
    for both in _EVERYDAY
    for (start, true), (_, false) in (both, both[::-1])
)

"""Evol-Instruct's operators, applied to a task's outline before it has a scene or words."""

from collections.abc import Callable
from dataclasses import dataclass, field

from rollhouse.envs.rearrange.tasks.draws import Draws


def _tickets(**weights: int) -> list[str]:
    return [name for name, weight in weights.items() for _ in range(weight)]


_SEEDS = _tickets(move=50, several=7, remove=7, swap=3, door=5, go=2, find=2, fetch=3, count=7, every=6, need=8)
_RARE = _tickets(
    count=6,
    every=4,
    every_of_kind=5,
    any_of_kind=6,
    spread=5,
    clear=4,
    several_doors=3,
    need=6,
    either=2,
    another=1,
    carry=1,
)
_FURTHER = _tickets(move=12, remove=3, door=4, count=2, every=1, need=1, any_of_kind=1, fetch=1, go=1, met=4)
_BRANCHES = ("move", "remove", "door")  # what a condition can choose between, or a correction can call off
LAST = ("fetch", "carry", "find", "go")  # these say where the robot ends, or with what


@dataclass
class Request:
    """One thing that an instruction asks for. `kind` names a method of `Requests`."""

    kind: str
    sourced: bool = False  # the words say where the object is
    described: bool = False  # they don't name it
    landmark: bool = False  # they don't name the destination
    located: bool = False  # they give the source by a landmark
    corrected: bool = False  # they also mention what is not meant
    shut: bool = False  # a container must be closed afterwards


@dataclass
class Outline:
    """The requests of one instruction, and how it is put."""

    requests: list[Request]
    frame: str = ""  # "conditional" or "cancelled": the first request has an alternative, which must not be done
    style: str = "plain"
    applied: list[str] = field(default_factory=list)


def _constrain(outline: Outline, draws: Draws) -> None:
    """Something to leave alone, to close afterwards, or to check first."""
    first, roll = outline.requests[0], draws.random()
    if roll < 0.45 and first.kind in _BRANCHES:
        outline.frame = "conditional"
    elif roll < 0.7 and first.kind in ("move", "count", "every", "several"):
        first.shut = True
    elif all(request.kind != "leave" for request in outline.requests):
        outline.requests.append(Request("leave", described=draws.chance(0.2)))


def _deepen(outline: Outline, draws: Draws) -> None:
    """One more request. A search stays alone, since carrying its object about would be one way to be near it."""
    kind = draws.choice(_FURTHER)
    if outline.requests[0].kind != "find" and (kind not in LAST or not _has_last(outline)):
        outline.requests.append(Request(kind, sourced=draws.chance(0.25)))


def _specify(outline: Outline, draws: Draws) -> None:
    """Any pear becomes the pear in a certain place."""
    draws.choice(outline.requests).sourced = True


def _reason(outline: Outline, draws: Draws) -> None:
    """A name becomes a description or a landmark, or is reached by a correction."""
    request, roll = draws.choice(outline.requests), draws.random()
    if roll < 0.48:
        request.described = True
    elif roll < 0.8:
        request.landmark, request.located = draws.choice(((True, False),) * 4 + ((False, True), (True, True)))
    elif roll < 0.94 or outline.requests[0].kind not in _BRANCHES:
        request.corrected = True
    else:
        outline.frame = "cancelled"


def _complicate_input(outline: Outline, draws: Draws) -> None:
    """A note, a list or a chat in place of plain sentences."""
    outline.style = draws.choice(("terse", "terse", "chatty", "chatty", "chatty", "listed"))


def _broaden(outline: Outline, draws: Draws) -> None:
    """A rarer kind of request in place of the first."""
    if not outline.frame and not _has_last(outline):
        outline.requests[0].kind = draws.choice(_RARE)


def _has_last(outline: Outline) -> bool:
    return any(request.kind in LAST for request in outline.requests)


OPERATORS: dict[str, Callable[[Outline, Draws], None]] = {
    "constraint": _constrain,
    "deepen": _deepen,
    "specific": _specify,
    "reasoning": _reason,
    "input": _complicate_input,
    "breadth": _broaden,
}
_ROUND = _tickets(constraint=4, deepen=2, specific=3, reasoning=8, input=5, breadth=2)


def evolved_outline(draws: Draws) -> Outline:
    """One plain request, after up to five rounds of evolution."""
    outline = Outline([Request(draws.choice(_SEEDS))])
    for _ in range(draws.choice((0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5))):
        outline.applied.append(draws.choice(_ROUND))
        OPERATORS[outline.applied[-1]](outline, draws)
    return outline

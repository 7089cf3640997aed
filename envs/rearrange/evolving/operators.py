"""The six operators. Each edits a task's errands, or gives None where it has nothing to work on."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from rollhouse.envs.rearrange.evolving.errands import CARRIED, Errand, places_of
from rollhouse.envs.rearrange.tasks.clutter import MOST_ON_A_SURFACE
from rollhouse.envs.rearrange.tasks.task import Placement, Task
from rollhouse.envs.rearrange.world import MAX_OBJECTS, SLOTS, SURFACES, TRAIN_CATEGORIES

# Beyond these, a policy that has to search runs out of steps, and the words out of bytes.
MOST_CARRIES, MOST_ERRANDS = 4, 4
_CHOICES = 8  # breadth takes the rarest of so many pairs


@dataclass(frozen=True)
class Request:
    """A task with its errands, if its goal has that form."""

    task: Task
    errands: tuple[Errand, ...] | None
    listed: bool = False  # worded as a list


Operator = Callable[[Request, Random, Counter[Placement]], Request | None]


def _constrain(request: Request, draw: Random, _: Counter[Placement]) -> Request | None:
    """Something must be left alone."""
    errands = request.errands or ()
    if not _has_room(request) or any(errand.kind == "keep" for errand in errands):
        return None
    if not (lone := _lone(request.task, errands)):
        return None
    thing = draw.choice(lone)
    return replace(request, errands=(*errands, Errand("keep", thing, places_of(request.task, thing)[0])))


def _deepen(request: Request, draw: Random, _: Counter[Placement]) -> Request | None:
    """One more thing to carry: another category, or the other instances of one."""
    errands = request.errands or ()
    if not _has_room(request):
        return None
    if draw.random() < 0.25 and (widened := _every_instance(request, draw)):
        return widened
    ends = [errand.place for errand in errands if errand.kind == "move"]
    moves = _moves(request.task, errands)
    same_end = [move for move in moves if move[1] in ends]
    if not moves:
        return None
    thing, place = draw.choice(same_end if same_end and draw.random() < 0.5 else moves)
    return replace(request, errands=(*errands, Errand("move", thing, place)))


def _specify(request: Request, draw: Random, _: Counter[Placement]) -> Request | None:
    """Any pear becomes the pear in a certain place."""
    index = _pick(request, draw, lambda e: e.kind == "move" and not e.source and not e.every)
    if index is None or request.errands is None:
        return None
    places = places_of(request.task, request.errands[index].thing)
    lone = [place for place in places if places.count(place) == 1]
    return _edited(request, index, source=draw.choice(lone)) if lone else None


def _reason(request: Request, draw: Random, _: Counter[Placement]) -> Request | None:
    """A name becomes a description."""
    index = _pick(request, draw, lambda e: e.thing in TRAIN_CATEGORIES and not e.described and not e.every)
    return None if index is None else _edited(request, index, described=True)


def _list(request: Request, *_: object) -> Request | None:
    return None if request.errands is None or request.listed else replace(request, listed=True)


def _broaden(request: Request, draw: Random, used: Counter[Placement]) -> Request | None:
    """A new task of the same kinds of errand, between the things and places that have been paired least."""
    carried = [errand for errand in request.errands or () if errand.kind in CARRIED]
    errands: list[Errand] = []
    for old in carried or [Errand("move")]:
        if old.kind == "remove" and (lone := _lone(request.task, [*errands, old])):
            thing = draw.choice(lone)
            errands.append(Errand("remove", thing, places_of(request.task, thing)[0]))
        elif moves := _moves(request.task, errands):
            thing, place = min(draw.sample(moves, min(_CHOICES, len(moves))), key=used.__getitem__)
            errands.append(Errand("move", thing, place, described=old.described and thing in TRAIN_CATEGORIES))
    return replace(request, errands=tuple(errands)) if errands else None


OPERATORS: dict[str, Operator] = {
    "constraint": _constrain,
    "deepen": _deepen,
    "specific": _specify,
    "reasoning": _reason,
    "input": _list,
    "breadth": _broaden,
}


def _every_instance(request: Request, draw: Random) -> Request | None:
    task, errands = request.task, request.errands or ()
    index = _pick(request, draw, lambda e: e.kind == "move" and not (e.source or e.every or e.described))
    if index is None:
        return None
    thing, end = errands[index].thing, errands[index].place
    filled = Counter(place for _, place in task.objects)
    roomy = [place for place in SURFACES if place != end and filled[place] < MOST_ON_A_SURFACE]
    if len(places_of(task, thing)) > 1 or not roomy or len(task.objects) == MAX_OBJECTS:
        return None
    crowded = replace(task, objects=(*task.objects, (thing, draw.choice(roomy))))
    return _edited(replace(request, task=crowded), index, every=True)


def _has_room(request: Request) -> bool:
    """For one more errand. Where the robot must end up somewhere, the order of the words would matter."""
    errands = request.errands
    if errands is None or len(errands) >= MOST_ERRANDS or any(errand.kind in ("go", "find") for errand in errands):
        return False
    return sum(len(places_of(request.task, e.thing)) if e.every else e.kind in CARRIED for e in errands) < MOST_CARRIES


def _free(task: Task, errands: Sequence[Errand]) -> list[str]:
    """The scene's categories that no errand is about. The held-out ones stay so, where there are others."""
    taken = {errand.thing for errand in errands}
    present = [thing for thing in dict.fromkeys(thing for thing, _ in task.objects) if thing not in taken]
    return [thing for thing in present if thing in TRAIN_CATEGORIES] or present


def _lone(task: Task, errands: Sequence[Errand]) -> list[str]:
    return [thing for thing in _free(task, errands) if len(places_of(task, thing)) == 1]


def _moves(task: Task, errands: Sequence[Errand]) -> list[Placement]:
    filled, present = Counter(place for _, place in task.objects), set(task.objects)
    ends = [place for place in SURFACES if filled[place] + MOST_CARRIES <= SLOTS]
    return [(thing, end) for thing in _free(task, errands) for end in ends if (thing, end) not in present]


def _pick(request: Request, draw: Random, fits: Callable[[Errand], bool]) -> int | None:
    indices = [index for index, errand in enumerate(request.errands or ()) if fits(errand)]
    return draw.choice(indices) if indices else None


def _edited(request: Request, index: int, source: str = "", every: bool = False, described: bool = False) -> Request:
    errands = list(request.errands or ())
    old = errands[index]
    errands[index] = old._replace(
        source=source or old.source, every=every or old.every, described=described or old.described
    )
    return replace(request, errands=tuple(errands))

"""The six operators. Each edits a task's subgoals, or gives None where it has nothing to work on."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from rollhouse.envs.rearrange.evolving.subgoals import CARRIED, Subgoal, places_of
from rollhouse.envs.rearrange.tasks.clutter import MAX_PER_SURFACE
from rollhouse.envs.rearrange.tasks.task import Placement, Task
from rollhouse.envs.rearrange.world import MAX_OBJECTS, SLOTS, SURFACES, TRAIN_CATEGORIES

# Beyond these, a policy that has to search runs out of steps, and the words out of bytes.
MAX_CARRIES, MAX_SUBGOALS = 4, 4
_CHOICES = 8  # breadth takes the rarest of so many pairs


@dataclass(frozen=True)
class Request:
    """A task with its subgoals, if its goal has that form."""

    task: Task
    subgoals: tuple[Subgoal, ...] | None
    listed: bool = False  # worded as a list


Operator = Callable[[Request, Random, Counter[Placement]], Request | None]


def _constrain(request: Request, rng: Random, _: Counter[Placement]) -> Request | None:
    """Something must be left alone."""
    subgoals = request.subgoals or ()
    if not _has_room(request) or any(subgoal.kind == "keep" for subgoal in subgoals):
        return None
    if not (lone := _lone(request.task, subgoals)):
        return None
    thing = rng.choice(lone)
    return replace(request, subgoals=(*subgoals, Subgoal("keep", thing, places_of(request.task, thing)[0])))


def _deepen(request: Request, rng: Random, _: Counter[Placement]) -> Request | None:
    """One more thing to carry: another category, or the other instances of one."""
    subgoals = request.subgoals or ()
    if not _has_room(request):
        return None
    if rng.random() < 0.25 and (widened := _every_instance(request, rng)):
        return widened
    ends = [subgoal.place for subgoal in subgoals if subgoal.kind == "move"]
    moves = _moves(request.task, subgoals)
    same_end = [move for move in moves if move[1] in ends]
    if not moves:
        return None
    thing, place = rng.choice(same_end if same_end and rng.random() < 0.5 else moves)
    return replace(request, subgoals=(*subgoals, Subgoal("move", thing, place)))


def _specify(request: Request, rng: Random, _: Counter[Placement]) -> Request | None:
    """Any pear becomes the pear in a certain place."""
    index = _pick(request, rng, lambda e: e.kind == "move" and not e.source and not e.every)
    if index is None or request.subgoals is None:
        return None
    places = places_of(request.task, request.subgoals[index].thing)
    lone = [place for place in places if places.count(place) == 1]
    return _edited(request, index, source=rng.choice(lone)) if lone else None


def _reason(request: Request, rng: Random, _: Counter[Placement]) -> Request | None:
    """A name becomes a description."""
    index = _pick(request, rng, lambda e: e.thing in TRAIN_CATEGORIES and not e.described and not e.every)
    return None if index is None else _edited(request, index, described=True)


def _list(request: Request, *_: object) -> Request | None:
    return None if request.subgoals is None or request.listed else replace(request, listed=True)


def _broaden(request: Request, rng: Random, used: Counter[Placement]) -> Request | None:
    """A new task of the same kinds of subgoal, between the things and places that have been paired least."""
    carried = [subgoal for subgoal in request.subgoals or () if subgoal.kind in CARRIED]
    subgoals: list[Subgoal] = []
    for old in carried or [Subgoal("move")]:
        if old.kind == "remove" and (lone := _lone(request.task, [*subgoals, old])):
            thing = rng.choice(lone)
            subgoals.append(Subgoal("remove", thing, places_of(request.task, thing)[0]))
        elif moves := _moves(request.task, subgoals):
            thing, place = min(rng.sample(moves, min(_CHOICES, len(moves))), key=used.__getitem__)
            subgoals.append(Subgoal("move", thing, place, described=old.described and thing in TRAIN_CATEGORIES))
    return replace(request, subgoals=tuple(subgoals)) if subgoals else None


OPERATORS: dict[str, Operator] = {
    "constraint": _constrain,
    "deepen": _deepen,
    "specific": _specify,
    "reasoning": _reason,
    "input": _list,
    "breadth": _broaden,
}


def _every_instance(request: Request, rng: Random) -> Request | None:
    task, subgoals = request.task, request.subgoals or ()
    index = _pick(request, rng, lambda e: e.kind == "move" and not (e.source or e.every or e.described))
    if index is None:
        return None
    thing, end = subgoals[index].thing, subgoals[index].place
    filled = Counter(place for _, place in task.objects)
    roomy = [place for place in SURFACES if place != end and filled[place] < MAX_PER_SURFACE]
    if len(places_of(task, thing)) > 1 or not roomy or len(task.objects) == MAX_OBJECTS:
        return None
    crowded = replace(task, objects=(*task.objects, (thing, rng.choice(roomy))))
    return _edited(replace(request, task=crowded), index, every=True)


def _has_room(request: Request) -> bool:
    """For one more subgoal. Where the robot must end up somewhere, the order of the words would matter."""
    subgoals = request.subgoals
    if subgoals is None or len(subgoals) >= MAX_SUBGOALS or any(subgoal.kind in ("go", "find") for subgoal in subgoals):
        return False
    return sum(len(places_of(request.task, e.thing)) if e.every else e.kind in CARRIED for e in subgoals) < MAX_CARRIES


def _free(task: Task, subgoals: Sequence[Subgoal]) -> list[str]:
    """The scene's categories that no subgoal is about. The held-out ones stay so, where there are others."""
    taken = {subgoal.thing for subgoal in subgoals}
    present = [thing for thing in dict.fromkeys(thing for thing, _ in task.objects) if thing not in taken]
    return [thing for thing in present if thing in TRAIN_CATEGORIES] or present


def _lone(task: Task, subgoals: Sequence[Subgoal]) -> list[str]:
    return [thing for thing in _free(task, subgoals) if len(places_of(task, thing)) == 1]


def _moves(task: Task, subgoals: Sequence[Subgoal]) -> list[Placement]:
    filled, present = Counter(place for _, place in task.objects), set(task.objects)
    ends = [place for place in SURFACES if filled[place] + MAX_CARRIES <= SLOTS]
    return [(thing, end) for thing in _free(task, subgoals) for end in ends if (thing, end) not in present]


def _pick(request: Request, rng: Random, fits: Callable[[Subgoal], bool]) -> int | None:
    indices = [index for index, subgoal in enumerate(request.subgoals or ()) if fits(subgoal)]
    return rng.choice(indices) if indices else None


def _edited(request: Request, index: int, source: str = "", every: bool = False, described: bool = False) -> Request:
    subgoals = request.subgoals or ()
    old = subgoals[index]
    edited = old._replace(source=source or old.source, every=every or old.every, described=described or old.described)
    return replace(request, subgoals=(*subgoals[:index], edited, *subgoals[index + 1 :]))

"""Goals in disjunctive normal form: each clause bounds the object counts, the robot's place and the doors.

Objects are counted by kind: kind k is the k-th category that the goal names, and kind 0 is all the rest. A clause says
nothing of how many objects a scene has, so the searching expert can read one without learning what it hasn't seen.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from rollhouse.envs.rearrange.tasks.task import Goal
from rollhouse.envs.rearrange.world import DOORS, HAND, PLACES, RECEPTACLES, SLOTS
from rollhouse.errors import InputError

MAX_CLAUSES = 1024
_MAX_PAIRINGS = 32 * MAX_CLAUSES  # tried for one goal, which bounds the time that compiling takes

Bound = tuple[int, int, int, int]  # a kind, a receptacle or HAND, the least count and the most
_ABOUT_OBJECTS = ("on", "holding", "near")
_ANYWHERE = frozenset(range(len(PLACES)))


class Clause(NamedTuple):
    """A conjunction: all the bounds hold, the robot is at one of the places, and the doors are as given."""

    bounds: tuple[Bound, ...] = ()
    places: frozenset[int] = _ANYWHERE
    doors: frozenset[tuple[int, bool]] = frozenset()  # a door, and whether it is open


def facts(goal: Goal) -> Iterator[tuple[str, Any]]:
    """The leaves of a goal, from left to right."""
    ((operator, operand),) = goal.items()
    if operator in ("all", "any", "not"):
        for part in [operand] if operator == "not" else operand:
            yield from facts(part)
    else:
        yield operator, operand


def named_categories(goal: Goal) -> tuple[str, ...]:
    """The categories that a goal names, in the order of their kinds."""
    names = [operand["object"] if fact == "on" else operand for fact, operand in facts(goal) if fact in _ABOUT_OBJECTS]
    return tuple(name for name in dict.fromkeys(names) if name is not None)


def compile_goal(goal: Goal, possible: Callable[[Clause], bool] = lambda _: True) -> tuple[Clause, ...]:
    """Clauses of which at least one holds exactly when the goal does, leaving out those that are not `possible`."""
    categories, pairings = named_categories(goal), 0

    def expand(formula: Goal, wanted: bool) -> list[Clause]:
        nonlocal pairings
        ((operator, operand),) = formula.items()
        if operator == "not":
            return expand(operand, not wanted)
        if operator not in ("all", "any"):
            return list(filter(possible, _fact(operator, operand, wanted, categories)))
        parts = [expand(part, wanted) for part in operand]
        if (operator == "any") == wanted:
            return _distinct(clause for part in parts for clause in part)
        clauses, *others = sorted(parts, key=len)  # the narrow parts first, which rule out the most
        for part in others:
            pairings += len(clauses) * len(part)
            if pairings > _MAX_PAIRINGS:
                raise _too_many_ways()
            clauses = _distinct(both for clause in clauses for both in _narrowed(clause, part) if possible(both))
        return clauses

    return tuple(expand(goal, True))


def _fact(fact: str, operand: Any, wanted: bool, categories: tuple[str, ...]) -> list[Clause]:
    def kind_of(category: str) -> int:
        return categories.index(category) + 1

    if fact == "open":
        return [Clause(doors=frozenset({(DOORS.index(operand), wanted)}))]
    if fact == "robot_at":
        there = frozenset({PLACES.index(operand)})
        return [Clause(places=there if wanted else _ANYWHERE - there)]
    if fact == "near":
        return _near(kind_of(operand), wanted)
    if fact == "holding" and operand is None:
        return _none_of([(kind, HAND) for kind in range(len(categories) + 1)], wanted)
    if fact == "holding":
        return _none_of([(kind_of(operand), HAND)], not wanted)
    kind, receptacle, count = kind_of(operand["object"]), RECEPTACLES.index(operand["at"]), operand["count"]
    if count == "all":
        return _none_of([(kind, column) for column in range(HAND + 1) if column != receptacle], wanted)
    if count > SLOTS and not wanted:
        return [Clause()]
    return [Clause(((kind, receptacle, count, max(count, SLOTS)) if wanted else (kind, receptacle, 0, count - 1),))]


def _none_of(cells: list[tuple[int, int]], wanted: bool) -> list[Clause]:
    if wanted:
        return [Clause(tuple((*cell, 0, 0) for cell in cells))]
    return [Clause(((*cell, 1, SLOTS),)) for cell in cells]


def _near(kind: int, wanted: bool) -> list[Clause]:
    clauses = [] if wanted else [Clause(places=frozenset(range(len(RECEPTACLES), len(PLACES))))]
    for receptacle, name in enumerate(RECEPTACLES):
        there = frozenset({receptacle})
        door = frozenset({(DOORS.index(name), wanted)} if name in DOORS else ())
        if wanted:
            clauses.append(Clause(((kind, receptacle, 1, SLOTS),), there, door))
        else:
            clauses.append(Clause(((kind, receptacle, 0, 0),), there))
            clauses += [Clause((), there, door)] if door else []
    return clauses


def _narrowed(clause: Clause, choices: list[Clause]) -> list[Clause]:
    """The ways to meet `clause` and one of `choices`."""
    ways = [both for choice in choices if (both := _conjoin(clause, choice)) is not None]
    return [clause] if clause in ways else ways


def _conjoin(a: Clause, b: Clause) -> Clause | None:
    places, doors = a.places & b.places, a.doors | b.doors
    if not places or len(dict(doors)) < len(doors):
        return None
    ranges = {(kind, column): (low, high) for kind, column, low, high in a.bounds}
    for kind, column, low, high in b.bounds:
        other_low, other_high = ranges.get((kind, column), (low, high))
        low, high = ranges[kind, column] = max(low, other_low), min(high, other_high)
        if low > high:
            return None
    return Clause(tuple(sorted((*cell, *counts) for cell, counts in ranges.items())), places, doors)


def _distinct(clauses: Iterable[Clause]) -> list[Clause]:
    found: dict[Clause, None] = {}
    for clause in clauses:
        found[clause] = None
        if len(found) > MAX_CLAUSES:
            raise _too_many_ways()
    return list(found)


def _too_many_ways() -> InputError:
    return InputError(f"the goal can be met in too many ways: the limit is {MAX_CLAUSES:,} combinations of choices")

"""An exhaustive search for a plan within the step limit, for the few tasks where the planner's rules take too long.

It is a depth-first branch and bound over macro actions (go somewhere, open the door if need be, act): a branch is
dropped as soon as a lower bound on the steps still needed passes the limit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rollhouse.envs.rearrange.experts import actions_by_place
from rollhouse.envs.rearrange.tasks.clauses import Clause, named_categories
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.envs.rearrange.world import ACTIONS, DOORS, HAND, PLACES, RECEPTACLES, SLOTS
from rollhouse.errors import InputError

MAX_STATES = 20_000

_DOOR_PLACES = tuple(PLACES.index(door) for door in DOORS)
_NAVIGATE, _OPEN, _CLOSE, _PLACE = (actions_by_place(verb) for verb in ("navigate", "open", "close", "place"))

Move = int | tuple[int, int]  # an action, or the kind to pick and where


class _World(NamedTuple):
    stored: tuple[tuple[int, ...], ...]  # by kind, then by receptacle
    held: int  # a kind, or -1
    place: int
    closed: frozenset[int]  # places


def find_plan(task: Task, clauses: Sequence[Clause], step_limit: int) -> list[int]:
    """Actions that reach the goal in at most `step_limit` steps. Raises `InputError` if there are none."""
    names = named_categories(task.goal)
    contents: dict[tuple[int, int], list[str]] = {}
    for category, name in task.objects:
        kind = names.index(category) + 1 if category in names else 0
        contents.setdefault((kind, RECEPTACLES.index(name)), []).append(category)
    stored = tuple(tuple(len(contents.get((kind, at), ())) for at in range(HAND)) for kind in range(len(names) + 1))
    closed = frozenset(PLACES.index(door) for door in DOORS if door not in task.open)
    start = _World(stored, -1, PLACES.index("start"), closed)

    budget = MAX_STATES
    for search in sorted((_Search(clause, len(stored)) for clause in clauses), key=lambda each: each.bound(start)):
        moves = search.run(start, step_limit, budget)
        if moves is not None:
            return _actions(moves, contents)
        budget = search.budget
    if budget <= 0:
        raise InputError(
            f"the goal seems unreachable within {step_limit} steps: a search of {MAX_STATES:,} states found no plan"
        )
    raise InputError(f"the goal is unreachable within the limit of {step_limit} steps")


def _actions(moves: list[Move], contents: dict[tuple[int, int], list[str]]) -> list[int]:
    actions, kind, category = [], 0, ""
    for move in moves:
        if isinstance(move, tuple):
            kind, category = move[0], contents[move].pop()
            actions.append(ACTIONS.index(f"pick {category}"))
        else:
            actions.append(move)
            if ACTIONS[move].startswith("place"):
                contents.setdefault((kind, _PLACE.index(move)), []).append(category)
    return actions


class _Search:
    def __init__(self, clause: Clause, kinds: int) -> None:
        self._low = [[0] * (HAND + 1) for _ in range(kinds)]
        self._high = [[SLOTS] * (HAND + 1) for _ in range(kinds)]
        for kind, column, least, most in clause.bounds:
            self._low[kind][column], self._high[kind][column] = least, most
        self._places = clause.places
        self._doors = {_DOOR_PLACES[door]: is_open for door, is_open in clause.doors}
        self._best_steps_left: dict[_World, int] = {}
        self.budget = 0

    def run(self, world: _World, steps: int, budget: int) -> list[Move] | None:
        self.budget = budget
        return self._descend(world, steps) if self.bound(world) <= steps else None

    def _descend(self, world: _World, steps: int) -> list[Move] | None:
        options: list[tuple[int, int, int, list[Move], _World]] = []
        for moves, after in self._macro_actions(world):
            left = steps - len(moves)
            if self.budget > 0 and self._best_steps_left.get(after, -1) < left:
                self._best_steps_left[after], self.budget = left, self.budget - 1
                if (needed := self.bound(after)) <= left:
                    options.append((len(moves) + needed, needed, len(options), moves, after))
        for _, needed, _, moves, after in sorted(options):
            rest = self._descend(after, steps - len(moves)) if needed else []
            if rest is not None:
                return moves + rest
        return None

    def _macro_actions(self, world: _World) -> Iterator[tuple[list[Move], _World]]:
        def go(place: int) -> list[Move]:
            return [] if place == world.place else [_NAVIGATE[place]]

        def transfer(kind: int, place: int, change: int) -> tuple[list[Move], _World]:
            moves = go(place) + ([_OPEN[place]] if place in world.closed else [])
            stored = [list(row) for row in world.stored]
            stored[kind][place] += change
            after = _World(tuple(map(tuple, stored)), kind if change < 0 else -1, place, world.closed - {place})
            return [*moves, (kind, place) if change < 0 else _PLACE[place]], after

        free = [SLOTS - sum(column) for column in zip(*world.stored, strict=True)]
        if world.held >= 0:
            yield from (transfer(world.held, place, 1) for place in range(HAND) if free[place])
        else:
            unsettled = [bool(self._moves(world, kind)) or self._low[kind][HAND] > 0 for kind in range(len(self._low))]
            arrivals = sum(self._moves(world, kind) for kind in range(len(self._low)))
            for kind, row in enumerate(world.stored):
                sources = (at for at, count in enumerate(row) if count and (unsettled[kind] or free[at] < arrivals))
                yield from (transfer(kind, place, -1) for place in sources)
        for place in self._wrong_doors(world):
            toggle = _OPEN[place] if place in world.closed else _CLOSE[place]
            yield [*go(place), toggle], world._replace(place=place, closed=world.closed ^ {place})
        if world.place not in self._places:
            yield go(min(self._places)), world._replace(place=min(self._places))

    def _wrong_doors(self, world: _World) -> set[int]:
        return {place for place, is_open in self._doors.items() if is_open == (place in world.closed)}

    def _gaps(self, world: _World, kind: int) -> tuple[list[int], list[int]]:
        """How many of a kind each receptacle lacks, and how many it has too many."""
        row = world.stored[kind]
        missing = [max(least - count, 0) for least, count in zip(self._low[kind], row, strict=False)]
        return missing, [max(count - most, 0) for most, count in zip(self._high[kind], row, strict=False)]

    def _moves(self, world: _World, kind: int) -> int:
        return max(map(sum, self._gaps(world, kind)))

    def bound(self, world: _World) -> int:
        """No plan is shorter than this. It is zero only where the clause holds."""
        picks = placings = 0
        may_pick, may_place, lacking = [0] * HAND, [0] * HAND, [0] * HAND
        must_enter, delivers_here = set(), False
        for kind, row in enumerate(world.stored):
            low, high, holds = self._low[kind], self._high[kind], world.held == kind
            missing, extra = self._gaps(world, kind)
            # What is picked up is put down again, but for what the hand starts and ends with.
            taken = max(sum(extra), sum(missing) + low[HAND] - holds)
            put = max(sum(missing), taken + holds - (high[HAND] > 0))
            picks, placings = picks + taken, placings + put
            if not (taken or put):
                continue
            spare_picks, spare_placings = taken - sum(extra), put - sum(missing)
            rooms = [min(max(high[at] - count, 0), missing[at] + spare_placings) for at, count in enumerate(row)]
            unused = sum(rooms) - put
            for place, (count, room) in enumerate(zip(row, rooms, strict=True)):
                may_pick[place] += min(max(count - low[place], 0), extra[place] + spare_picks)
                may_place[place] += room
                forced = max(missing[place], room - unused if unused >= 0 else 0)
                lacking[place] += forced
                delivers_here |= holds and place == world.place and room > 0
                if forced or extra[place]:
                    must_enter.add(place)
        if world.held >= 0 and picks and not placings:
            placings, delivers_here = 1, True

        # A pick needs no trip of its own where the robot has just put something down, or stands already.
        arrivals = [count + (place == world.place) for place, count in enumerate(may_place)]
        trips = placings - delivers_here + max(picks - sum(map(min, may_pick, arrivals)), 0)
        free = [SLOTS - sum(column) for column in zip(*world.stored, strict=True)]
        clearings = sum(max(lacking[place] - free[place] - may_pick[place], 0) for place in range(HAND))

        opened = must_enter & world.closed
        to_toggle = self._wrong_doors(world._replace(closed=world.closed - opened))
        on_the_way = {world.place, *(place for place in range(HAND) if may_pick[place] or may_place[place])}
        detours = len(to_toggle - on_the_way) + (not self._places & (on_the_way | to_toggle))
        steps = picks + placings + trips + 2 * clearings + len(opened) + len(to_toggle) + detours
        return max(steps, world.place not in self._places)

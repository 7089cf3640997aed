"""`experts.py` for the CPU. A set of places is an integer, with a bit for each."""

from typing import Any

import numpy as np

from rollhouse.envs.rearrange import experts
from rollhouse.envs.rearrange.experts import FIRST_PICK, FIRST_PLACE, HOLDS, PICK, SEARCH_ORDER, STAND, TOGGLE
from rollhouse.envs.rearrange.kernels import (
    PLACE_AT,
    Array,
    State,
    Table,
    count_objects,
    kernel,
    receptacle_in_reach,
    subroutine,
)
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, HAND, PLACES, SLOTS, STOP

_NAVIGATE, _OPEN, _CLOSE = (np.array(experts.actions_by_place(verb)) for verb in ("navigate", "open", "close"))
_ORDER = np.array([PLACES.index(place) for place in SEARCH_ORDER])
_PLACE_OF_DOOR = np.array([PLACES.index(door) for door in DOORS])
_PLACES, _CATEGORIES, _DOORS = len(PLACES), len(CATEGORIES), len(DOORS)


@kernel
def act(table: Table, state: State, omniscient: bool, can_stop: bool, actions: Array, scratch: Any) -> None:
    """`Dynamics.expert_action`."""
    stored, pick, options = scratch
    for row in range(len(actions)):
        task, here = state.task[row], PLACE_AT[state.spot[row]]
        held = count_objects(table.categories, task, state.slots, state.held[row], row, stored)
        unseen = to_check = 0
        for receptacle in range(HAND):
            if not (omniscient or state.seen[row, receptacle]):
                unseen |= 1 << receptacle
                to_check |= table.tested[task, receptacle] << receptacle
                for kind in range(len(stored)):
                    stored[kind, receptacle] = table.told[task, kind, receptacle]
        open_doors = unknown_doors = doors_to_check = 0
        for door in range(_DOORS):
            open_doors |= state.open[row, door] << _PLACE_OF_DOOR[door]
            if not (omniscient or state.seen[row, HAND + door]):
                unknown_doors |= 1 << _PLACE_OF_DOOR[door]
                doors_to_check |= table.tested[task, HAND + door] << _PLACE_OF_DOOR[door]

        clause, to_toggle, least = 0, 0, 2**30
        for each in range(table.first_clause[task], table.first_clause[task] + table.clause_count[task]):
            wrong_doors = cost = 0
            for door in range(_DOORS):
                if table.doors[each, door] >= 0:
                    wrong = (~open_doors if table.doors[each, door] else open_doors) | unknown_doors
                    wrong_doors, cost = wrong_doors | wrong & 1 << _PLACE_OF_DOOR[door], cost + 1
            in_position = table.places[each, here] and not wrong_doors
            cost += _cost(table.low[each], table.high[each], stored, held, unseen, in_position)
            if cost < least:
                clause, to_toggle, least = each, wrong_doors, cost
        low, high, to_stand = table.low[clause], table.high[clause], 0
        to_place, to_pick, to_search = _targets(low, high, stored, held, unseen, pick, options)
        for place in range(_PLACES):
            to_stand |= table.places[clause, place] << place
        wants, want = (doors_to_check, to_check, to_place, to_pick, to_search, to_toggle, to_stand), 0
        while wants[want] == 0:
            want += 1

        if not wants[want] >> here & 1:
            action = _NAVIGATE[_first(wants[want])]
        elif want == STAND:
            action = STOP if can_stop else 0
        elif want == TOGGLE and open_doors >> here & 1:
            action = _CLOSE[here]
        elif want == TOGGLE or receptacle_in_reach(state.spot, state.open, row) < 0:
            action = _OPEN[here]
        elif want == PICK:
            action = FIRST_PICK + _category_to_pick(table.categories[task], state.slots[row, here], pick, here)
        else:
            action = FIRST_PLACE + here
        planned = table.plan[task, state.plan_step[row]]
        actions[row] = planned if omniscient and planned >= 0 else action


@subroutine
def _first(places: int) -> int:
    for place in _ORDER:
        if places >> place & 1:
            return place
    return -1


@subroutine
def _category_to_pick(categories: Array, contents: Array, pick: Array, here: int) -> int:
    lowest = _CATEGORIES
    for value in contents:
        kind = 0
        for index in range(len(categories)):
            kind = index + 1 if categories[index] == value else kind
        if value > 0 and pick[kind] >> here & 1:
            lowest = min(lowest, value)
    return lowest - 1


@subroutine
def _cost(low: Array, high: Array, stored: Array, held: int, unseen: int, in_position: bool) -> int:
    deliverable, homeless = False, True
    for receptacle in range(HAND if held >= 0 else 0):
        free, reserved = _space(low, stored, receptacle)
        deliverable |= stored[held, receptacle] < low[held, receptacle] and free > 0
        homeless &= not (stored[held, receptacle] < high[held, receptacle] and free > reserved)

    cost, met = -int(deliverable), in_position
    for kind in range(len(stored)):
        must_hold, holds = low[kind, HAND], held == kind
        deficit, surplus, not_found, bounded = 0, 0, must_hold - holds, 0
        for receptacle in range(HAND):
            deficit += max(low[kind, receptacle] - stored[kind, receptacle], 0)
            surplus += max(stored[kind, receptacle] - high[kind, receptacle], 0)
            not_found += low[kind, receptacle] - stored[kind, receptacle]
            bounded |= (high[kind, receptacle] < SLOTS) << receptacle
        met &= deficit + surplus == 0 and must_hold <= holds <= high[kind, HAND] and not bounded & unseen
        surplus += holds and homeless and not deliverable
        cost += 4 * max(deficit, surplus) + 2 * must_hold + 8 * max(not_found, 0)
    return HOLDS if met else cost


@subroutine
def _space(low: Array, stored: Array, receptacle: int) -> tuple[int, int]:
    """A receptacle's free slots, and how many objects it still has to take."""
    free, reserved = SLOTS, 0
    for kind in range(len(stored)):
        free -= stored[kind, receptacle]
        reserved += max(low[kind, receptacle] - stored[kind, receptacle], 0)
    return free, reserved


@subroutine
def _targets(
    low: Array, high: Array, stored: Array, held: int, unseen: int, pick: Array, options: Array
) -> tuple[int, int, int]:
    """Where to place, to pick and to search. `pick` is left with where to pick each kind."""
    kinds = len(stored)
    one_free = two_free = one_unreserved = two_unreserved = unsure = any_needed = 0
    for receptacle in range(HAND):
        free, reserved = _space(low, stored, receptacle)
        for kind in range(kinds):
            unsure |= (high[kind, receptacle] < SLOTS) << receptacle & unseen
        any_needed |= reserved > 0
        one_free |= (free > 0) << receptacle
        two_free |= (free > 1) << receptacle
        one_unreserved |= (free > reserved) << receptacle
        two_unreserved |= (free > reserved + 1) << receptacle

    blocked = deliveries = held_allowed = lacking = 0
    for kind in range(kinds):
        needed = excess = spare = allowed = 0
        shortfall = low[kind, HAND] - (held == kind)
        for receptacle in range(HAND):
            count, fewest, most = stored[kind, receptacle], low[kind, receptacle], high[kind, receptacle]
            needed |= (count < fewest) << receptacle
            excess |= (count > most) << receptacle
            spare |= (count > fewest) << receptacle
            allowed |= (count < most) << receptacle
            shortfall += fewest - count
        lacking |= shortfall > 0
        vacancies = needed & one_free if needed else allowed & one_unreserved
        if (needed or excess) and not vacancies:
            blocked |= needed or allowed
        if held == kind:
            deliveries, held_allowed = needed & vacancies, allowed
        to_fetch = low[kind, HAND] > 0 and held != kind and not (any_needed or unsure)
        options[0, kind] = (excess or (spare if needed else 0)) if vacancies else 0
        options[1, kind] = spare if allowed & two_unreserved else 0
        options[2, kind] = excess
        options[3, kind] = spare if to_fetch else 0

    to_pick = 0
    for option in range(len(options)):
        if not to_pick:
            for kind in range(kinds):
                pick[kind] = options[option, kind] & (blocked if option == 1 else -1)
                to_pick |= pick[kind]
    to_search = unseen if lacking else unsure
    if held < 0:
        return 0, to_pick, to_search
    if deliveries or not (to_pick or high[held, HAND] == 0):
        return deliveries, 0, to_search
    return held_allowed & two_unreserved or held_allowed & one_unreserved or two_free, 0, to_search

"""`experts.py` as a Triton kernel, in the layout of `dynamics_triton.py`."""

from collections import namedtuple
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rollhouse.envs.rearrange import experts, world
from rollhouse.envs.rearrange.dynamics_triton import (
    AXIS,
    DOORS,
    HAND,
    PLACES,
    SLOTS,
    STOP,
    any_along,
    count_mask,
    count_objects,
    doors_by_place,
    in_reach,
    launch,
    load_bounds,
    load_slots,
    named_categories,
)
from rollhouse.envs.rearrange.kernels import State

ByPlace = namedtuple("ByPlace", ["navigate", "open", "close", "rank"])

CHECK_DOOR, CHECK_INSIDE, PLACE, PICK, SEARCH, TOGGLE, STAND, NOTHING = map(tl.constexpr, range(experts.STAND + 2))
HOLDS, FIRST_PICK, FIRST_PLACE = map(tl.constexpr, (experts.HOLDS, experts.FIRST_PICK, experts.FIRST_PLACE))
CATEGORIES = tl.constexpr(len(world.CATEGORIES))


def act(results: list[Tensor], task: Tensor, state: tuple[Any, ...], omniscient: bool, *parts: Any) -> None:
    """Launch `Dynamics.expert_action`, into `results`."""
    rules = experts.experts_on(task.device)
    by_place = ByPlace(rules.navigate, rules.open, rules.close, rules.rank)
    launch(_act, task, (State(*state), results[0], by_place, omniscient), *parts)


@triton.jit
def _act(
    state: tl.tuple,
    actions: tl.tensor,
    by_place: tl.tuple,
    OMNISCIENT: tl.constexpr,
    table: tl.tuple,
    maps: tl.tuple,
    S: tl.constexpr,
) -> None:
    """`Dynamics.expert_action`."""
    row, axis, door = tl.program_id(0).to(tl.int64), tl.arange(0, AXIS), doors_by_place(maps)
    task, place = tl.load(state.task + row), tl.load(maps.place_of_spot + tl.load(state.spot + row))
    slots, opened = load_slots(state.slots, row), tl.load(state.open + row * DOORS + door, door >= 0, 0)
    named = named_categories(table, task, S)
    stored, held = count_objects(named, slots, tl.load(state.held + row))
    seen, tested = state.seen + row * (HAND + DOORS), table.tested + task * (HAND + DOORS)
    unseen = ~(tl.load(seen + axis, axis < HAND, 1) | OMNISCIENT)
    unseen_door = ~(tl.load(seen + HAND + door, door >= 0, 1) | OMNISCIENT)
    told = table.told + (task * S.kinds + tl.arange(0, S.tile)[:, None]) * HAND + axis[None, :]
    stored = tl.where(unseen[None, :], tl.load(told, count_mask(S), 0).to(tl.int32), stored)

    clause, least = tl.load(table.first_clause + task), tl.full((), 2**30, tl.int32)
    cheapest, end = clause, clause + tl.load(table.clause_count + task)
    while clause < end:
        set_doors, wrong_doors = _doors(table, clause, door, opened, unseen_door)
        in_position = tl.load(table.places + clause * PLACES + place) & ~any_along(wrong_doors, 0)
        cost = _cost(table, clause, stored, held, unseen, in_position, S) + tl.sum(set_doors.to(tl.int32))
        cheapest, least = tl.where(cost < least, clause, cheapest), tl.minimum(cost, least)
        clause += 1
    to_place, to_pick, to_search = _targets(table, cheapest, stored, held, unseen, S)

    wants = tl.where(tl.load(table.places + cheapest * PLACES + axis, axis < PLACES, 0), STAND, NOTHING)
    wants = tl.where(_doors(table, cheapest, door, opened, unseen_door)[1], TOGGLE, wants)
    wants = tl.where(to_place, PLACE, tl.where(any_along(to_pick, 0), PICK, tl.where(to_search, SEARCH, wants)))
    wants = tl.where(tl.load(tested + axis, unseen, 0), CHECK_INSIDE, wants)
    wants = tl.where(tl.load(tested + HAND + door, unseen_door, 0), CHECK_DOOR, wants)
    rank = tl.where(axis == place, 0, tl.load(by_place.rank + axis, axis < PLACES, PLACES + 1).to(tl.int32))
    choice = tl.min((wants * AXIS + rank) * AXIS + axis)
    want, target = choice // (AXIS * AXIS), choice % AXIS

    here = in_reach(place, door, opened)
    action = tl.where(want == PICK, _pick(named, slots, to_pick, here), FIRST_PLACE + target)
    action = tl.where(any_along(here, 0) & (want != TOGGLE), action, tl.load(by_place.open + target))
    closes = (want == TOGGLE) & any_along(opened & (axis == place), 0)
    action = tl.where(want == STAND, STOP, tl.where(closes, tl.load(by_place.close + target), action))
    action = tl.where(target == place, action, tl.load(by_place.navigate + target))
    if OMNISCIENT:
        planned = tl.load(table.plan + task * S.plan_steps + tl.load(state.plan_step + row))
        action = tl.where(planned >= 0, planned, action)
    tl.store(actions + row, action if S.require_stop else action % STOP)


@triton.jit
def _doors(table: tl.tuple, clause: tl.tensor, door: tl.tensor, opened: tl.tensor, unseen: tl.tensor) -> tl.tuple:
    """The doors that a clause sets, and those of them that are not known to be right."""
    wanted = tl.load(table.doors + clause * DOORS + door, door >= 0, -1)
    return wanted >= 0, (wanted >= 0) & (((wanted > 0) ^ opened) | unseen)


@triton.jit
def _pick(named: tl.tensor, slots: tl.tensor, wanted: tl.tensor, here: tl.tensor) -> tl.tensor:
    contents, kinds = tl.sum(tl.where(here[:, None], slots, 0), 0), any_along(wanted & here[None, :], 1)
    matches = contents[None, :] == named[:, None]
    other = (contents > 0) & ~any_along(matches, 0)
    matches |= (tl.arange(0, named.shape[0]) == 0)[:, None] & other[None, :]
    return tl.min(tl.where(any_along(matches & kinds[:, None], 0), contents, CATEGORIES)) + FIRST_PICK - 1


@triton.jit
def _free(stored: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, AXIS) < HAND, SLOTS - tl.sum(stored, 0), 0)[None, :]


@triton.jit
def _cost(
    table: tl.tuple,
    clause: tl.tensor,
    stored: tl.tensor,
    held: tl.tensor,
    unseen: tl.tensor,
    in_position: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    low, high, must_hold, may_hold = load_bounds(table, clause, S)
    missing, free = tl.maximum(low - stored, 0), _free(stored)
    deficit, surplus = tl.sum(missing, 1), tl.sum(tl.maximum(stored - high, 0), 1)
    deliverable = held & any_along((missing > 0) & (free > 0), 1)
    homeless = held & ~any_along((stored < high) & (free > tl.sum(missing, 0)[None, :]), 1) & ~deliverable
    not_found = tl.maximum(tl.sum(low - stored, 1) + must_hold.to(tl.int32) - held.to(tl.int32), 0)
    costs = 4 * tl.maximum(deficit, surplus + homeless.to(tl.int32)) + tl.where(must_hold, 2, 0) + 8 * not_found
    unsure = any_along((high < SLOTS) & unseen[None, :] & count_mask(S), 1)
    unmet = (deficit + surplus > 0) | tl.where(held, ~may_hold, must_hold) | unsure
    return tl.where(in_position & ~any_along(unmet, 0), HOLDS, tl.sum(costs - deliverable.to(tl.int32)))


@triton.jit
def _targets(
    table: tl.tuple, clause: tl.tensor, stored: tl.tensor, held: tl.tensor, unseen: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    low, high, must_hold, may_hold = load_bounds(table, clause, S)
    needed, excess, spare, allowed = stored < low, stored > high, stored > low, stored < high
    is_needed, has_excess, free = any_along(needed, 1)[:, None], any_along(excess, 1)[:, None], _free(stored)
    unreserved = free - tl.sum(tl.maximum(low - stored, 0), 0)[None, :]
    roomy, destinations = allowed & (unreserved > 1), tl.where(is_needed, needed, allowed)
    vacancies = destinations & (tl.where(is_needed, free, unreserved) > 0)
    can_move = any_along(vacancies, 1)[:, None]

    sources = excess | (spare & is_needed & ~has_excess)
    blocked = any_along(destinations & (is_needed | has_excess) & ~can_move, 0)[None, :]
    in_the_way = blocked & spare & any_along(roomy, 1)[:, None]
    unsure = unseen & any_along((high < SLOTS) & count_mask(S), 0)
    settled = ~(any_along(needed, None) | any_along(unsure, 0))
    last = spare & (must_hold & ~held & settled)[:, None]
    pick = _or_else(sources & can_move, _or_else(in_the_way, _or_else(excess, last)))

    busy = any_along(held & ~may_hold, 0) | any_along(pick, None)
    letting_go = (held & busy)[:, None]
    spaces = _or_else(allowed & (unreserved > 0) & letting_go, (free > 1) & letting_go)
    place = any_along(_or_else(needed & vacancies & held[:, None], _or_else(roomy & letting_go, spaces)), 0)

    lacking = any_along(tl.sum(low - stored, 1) + must_hold.to(tl.int32) > held.to(tl.int32), 0)
    return place, pick & ~any_along(held, 0), unsure | (unseen & lacking)


@triton.jit
def _or_else(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.where(any_along(first, None), first, second)

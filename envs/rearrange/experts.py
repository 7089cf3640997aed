"""The planner and the searching expert: one set of rules, applied to the true world or to what the robot knows of it.

Both work on the goal's cheapest clause, in this order: look at what a condition tests, put down what is in the hand,
pick up what has to move, search, set the doors, take the last position. Among equal places they prefer the one where
the robot stands, and then the first of `SEARCH_ORDER`; among objects, the first of `CATEGORIES`.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rollhouse.engine.tensors import Tensors
from rollhouse.envs.rearrange.progress import clauses_of, count_objects
from rollhouse.envs.rearrange.skills import Reach
from rollhouse.envs.rearrange.tasks.table import TaskTable
from rollhouse.envs.rearrange.world import ACTIONS, CATEGORIES, DOORS, HAND, PLACES, SLOTS, STOP, SURFACES

EXPERTS = ("planner", "search")
SEARCH_ORDER = (*SURFACES, *(place for place in PLACES if place not in SURFACES))

# What an expert wants at a place, from the most urgent.
CHECK_DOOR, CHECK_INSIDE, PLACE, PICK, SEARCH, TOGGLE, STAND = range(7)
HOLDS = -100  # the cost of a clause that is known to hold
FIRST_PICK = ACTIONS.index(f"pick {CATEGORIES[0]}")
FIRST_PLACE = ACTIONS.index(f"place {PLACES[0]}")


def actions_by_place(verb: str) -> list[int]:
    """The action that applies `verb` to each place, or 0 where there is none."""
    ids = {name: action for action, name in enumerate(ACTIONS)}
    return [ids.get(f"{verb} {place}", ids.get(f"{verb} {place}_handle", 0)) for place in PLACES]


class Targets(NamedTuple):
    """Where the expert has something to do."""

    place: Tensor  # [N, receptacles] bool: where to put what is held
    pick: Tensor  # [N, kinds, receptacles] bool: what to pick up
    search: Tensor  # [N, receptacles] bool: where to look


class Experts:
    """Both scripted experts, batched in torch: the reference for the kernels."""

    def __init__(self, device: torch.device) -> None:
        self.navigate, self.open, self.close = (
            torch.tensor(actions_by_place(verb), device=device) for verb in ("navigate", "open", "close")
        )
        self.rank = torch.tensor([SEARCH_ORDER.index(place) + 1 for place in PLACES], device=device)
        self._door_of = torch.tensor([(*DOORS, place).index(place) for place in PLACES], device=device)

    def act(self, table: TaskTable, world: Tensors, reach: Reach, omniscient: bool) -> Tensor:
        """[N] actions, with STOP where the goal is known to hold."""
        task = world["task"]
        stored, held = count_objects(table, world)
        seen = torch.ones_like(world["seen"]) if omniscient else world["seen"]
        unseen, unchecked = ~seen[:, :HAND], table.tested[task] & ~seen
        if not omniscient:
            stored = torch.where(unseen[:, None], table.told[task], stored)
        clauses = clauses_of(table, task)
        doors = table.doors[clauses]
        wrong_doors = (doors >= 0) & ((doors != world["open"][:, None]) | ~seen[:, None, HAND:])
        in_position = table.places[clauses, reach.place[:, None]] & ~wrong_doors.any(2)
        costs = _costs(table.low[clauses], table.high[clauses], stored, held, unseen, in_position)
        rows, cheapest = torch.arange(len(task), device=task.device), (costs + (doors >= 0).sum(2)).argmin(1)
        clause, wrong_doors = clauses[rows, cheapest], wrong_doors[rows, cheapest]
        targets = _targets(table.low[clause], table.high[clause], stored, held, unseen)

        inside = torch.stack([unchecked[:, :HAND], targets.place, targets.pick.any(1), targets.search], 1)
        outside = pad(torch.stack([unchecked[:, HAND:], wrong_doors], 1), (0, 1))[:, :, self._door_of]
        wants = [outside[:, :1], pad(inside, (0, len(PLACES) - HAND)), outside[:, 1:], table.places[clause][:, None]]
        rank = self.rank.expand(len(task), -1).scatter(1, reach.place[:, None], 0)
        urgency = torch.arange(STAND + 1, device=task.device)[:, None] * (len(PLACES) + 1) + rank[:, None]
        choice = torch.where(torch.cat(wants, 1), urgency, 1000).flatten(1).argmin(1)
        want, target = choice // len(PLACES), choice % len(PLACES)

        is_open = (reach.door & world["open"]).any(1)
        action = torch.where(want == PICK, _pick(table.categories[task], targets.pick, reach), FIRST_PLACE + target)
        action = torch.where(reach.receptacle.any(1) & (want != TOGGLE), action, self.open[target])
        action = torch.where((want == TOGGLE) & is_open, self.close[target], action)
        action = torch.where(want == STAND, STOP, action)
        return torch.where(target == reach.place, action, self.navigate[target])


experts_on = cache(Experts)  #  built once, since a captured operator must not upload tensors


def _pick(categories: Tensor, wanted: Tensor, reach: Reach) -> Tensor:
    kinds = (wanted & reach.receptacle[:, None]).any(2, keepdim=True)
    named = reach.contents[:, None] == categories[:, :, None]
    other = (reach.contents > 0) & ~named.any(1)
    candidates = (named & kinds[:, 1:]).any(1) | (other & kinds[:, 0])
    return torch.where(candidates, reach.contents, len(CATEGORIES)).amin(1).long() + (FIRST_PICK - 1)


def _costs(low: Tensor, high: Tensor, stored: Tensor, held: Tensor, unseen: Tensor, in_position: Tensor) -> Tensor:
    """[N, clauses]. No work on a clause raises its own cost, so the choice can't swing between two.

    That is why the cost leaves out where the robot stands and how the doors are, until the clause is known to hold.
    """
    stored, held, must_hold, may_hold = stored[:, None], held[:, None], low[..., HAND] > 0, high[..., HAND] > 0
    low, high = low[..., :HAND], high[..., :HAND]
    missing, free = (low - stored).clamp(min=0), SLOTS - stored.sum(2, keepdim=True)
    deficit, surplus = missing.sum(3), (stored - high).clamp(min=0).sum(3)
    deliverable = held & ((missing > 0) & (free > 0)).any(3)
    homeless = held & ~((stored < high) & (free > missing.sum(2, keepdim=True))).any(3) & ~deliverable
    not_found = (low.sum(3) + must_hold - stored.sum(3) - held.long()).clamp(min=0)
    costs = 4 * torch.maximum(deficit, surplus + homeless) + 2 * must_hold + 8 * not_found - deliverable.long()
    unsure = ((high < SLOTS) & unseen[:, None, None]).any(3)
    unmet = (deficit + surplus > 0) | torch.where(held, ~may_hold, must_hold) | unsure
    return torch.where(in_position & ~unmet.any(2), HOLDS, costs.sum(2))


def _targets(low: Tensor, high: Tensor, stored: Tensor, held: Tensor, unseen: Tensor) -> Targets:
    must_hold, may_hold = low[..., HAND] > 0, high[..., HAND] > 0
    low, high = low[..., :HAND], high[..., :HAND]
    needed, excess, spare, allowed = stored < low, stored > high, stored > low, stored < high
    is_needed, has_excess = needed.any(2, keepdim=True), excess.any(2, keepdim=True)
    free = (SLOTS - stored.sum(1, keepdim=True)).expand_as(stored)
    unreserved = free - (low - stored).clamp(min=0).sum(1, keepdim=True)
    # What is cleared off a full receptacle must not go back, so a last free slot is not roomy.
    roomy = allowed & (unreserved > 1)
    destinations = torch.where(is_needed, needed, allowed)
    vacancies = destinations & (torch.where(is_needed, free, unreserved) > 0)
    can_move = vacancies.any(2, keepdim=True)

    sources = excess | (spare & is_needed & ~has_excess)
    blocked = (destinations & (is_needed | has_excess) & ~can_move).any(1, keepdim=True)
    in_the_way = blocked & spare & roomy.any(2, keepdim=True)
    to_fetch = must_hold & ~held
    # The object to end with is taken last, since it would have to be put down for anything else.
    unsure = unseen & (high < SLOTS).any(1)
    settled = ~(is_needed.any(1) | unsure.any(1, keepdim=True))
    last = spare & (to_fetch & settled)[..., None]
    pick = _first_with_any(sources & can_move, in_the_way, excess, last)

    holding = held.any(1, keepdim=True)
    deliveries = needed & vacancies & held[..., None]
    busy = (held & ~may_hold).any(1, keepdim=True) | pick.flatten(1).any(1, keepdim=True)
    letting_go = (held & busy)[..., None]
    spaces = (roomy, allowed & (unreserved > 0), free > 1)
    place = _first_with_any(deliveries, *(space & letting_go for space in spaces)).any(1)

    lacking = (low.sum(2) + must_hold > stored.sum(2) + held).any(1, keepdim=True)
    return Targets(place, pick & ~holding[..., None], unsure | (unseen & lacking))


def _first_with_any(*options: Tensor) -> Tensor:
    """Row by row, the first of the boolean `options` that has a true entry."""
    chosen = options[-1]
    for option in reversed(options[:-1]):
        chosen = torch.where(option.any((1, 2), keepdim=True), option, chosen)
    return chosen

"""The controller's inputs: what is left to do of a reading, in the light of the notes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.agents.policies.goal.corpus import AMOUNTS, GROUP, OBJECT_FLAGS, PLACE_FLAGS, RELATIONS
from rollhouse.agents.policies.goal.notes import Notes
from rollhouse.agents.policies.goal.reader import Reading
from rollhouse.agents.policies.tied.reader import NAMED_PLACES
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.rearrange.world import CATEGORIES, RECEPTACLES

CANDIDATES = 4  # the objects that the controller considers at one step
CELL_FEATURES, OBJECT_FEATURES, PLACE_FEATURES = 8, 12, 12
LEAST_DOUBT = 0.01  # below this probability, an object is absent
_AS_GOOD = 1.2  # a destination this close to the best, in log-probability, is one: "the counter" is either
_CERTAIN = 30.0  # a logit that outweighs any of the reader's
_OBJECTS, _PLACES, _RECEPTACLES = len(CATEGORIES), len(NAMED_PLACES), len(RECEPTACLES)


class _Goal(NamedTuple):
    """The likeliest goal, without its probability: imitation would teach a controller in doubt never to pick."""

    wanted: Tensor  # [B, categories]
    is_group: Tensor  # [B, 1]
    amounts: Tensor  # [B, categories]: indices of `AMOUNTS`
    ends: Tensor  # [B, categories, receptacles]
    sources: Tensor  # [B, categories, receptacles], but for those that turned out to lack the object
    passed: Tensor  # [B, places]: what stands between a landmark and a place two steps from it


def condition_holds(reading: Reading, notes: Notes) -> Tensor:
    """`[B]`: whether a door that is asked about was open, or an object there. False until it has been seen."""
    objects, places = _flags(reading)
    asked = objects["asked"].unsqueeze(-1) * places["asked_inside"][:, None, :_RECEPTACLES]
    return (places["asked_door"] * notes.first_open).any(1) | (asked * notes.first_lying).any((1, 2))


def goal_table(reading: Reading, notes: Notes) -> Tensors:
    """`candidates` `[B, CANDIDATES]`, and features of `objects`, `places` and `cells`.

    They leave out what is met, however it came to be, so a request that needs nothing looks like one that is done.
    """
    (flags, marked), held = _flags(reading), notes.held
    goal, unseen = _likeliest_goal(reading, notes, flags, marked), 1 - notes.searched
    takeable, unsearched = _left_to_do(goal, flags["optional"], notes)
    pending = (takeable + unsearched).amax(-1).clamp(max=1)

    landmarks = marked["landmark"] + marked["source_landmark"] + marked["asked_door"] + goal.passed
    unchecked = (landmarks * (1 - notes.visited) + marked["asked_inside"] * unseen).clamp(max=1)
    unseen_marker = (flags["marker"] + flags["source_marker"]) * ~notes.first_lying.any(-1)
    marker_search = unseen_marker.any(1, keepdim=True) * _all_places(unseen[:, :_RECEPTACLES])
    wrong_door = marked["open"] * (1 - notes.open) + marked["shut"] * notes.open.maximum(1 - notes.visited)
    places = [notes.here, notes.visited, notes.searched, notes.open, notes.here * notes.open, notes.here * unseen]
    places += [unchecked, marker_search, wrong_door, marked["stand"], marked["stand"] * notes.here]
    places += [marked["asked_door"] * (notes.open - notes.first_open)]

    to_hold, to_find = (goal.wanted * (goal.amounts == AMOUNTS.index(name)) for name in ("holding", "near"))
    order = pending * torch.arange(_OBJECTS, device=held.device) / _OBJECTS  # the expert's, among equals
    objects = [pending, pending * flags["optional"], pending * to_hold, pending * to_find, order]
    objects += [held, held * goal.wanted, held * to_hold, takeable.amax(-1), unsearched.amax(-1)]
    objects += [each.amax(1, keepdim=True).expand_as(held) for each in (held, unchecked.maximum(marker_search))]

    rank = 2 * pending + takeable.amax(-1) + 8 * held + 0.5 * reading.objects[..., 0].sigmoid()
    candidates = rank.topk(CANDIDATES).indices
    chosen = torch.arange(len(candidates), device=candidates.device).unsqueeze(1), candidates
    of_cells = takeable, unsearched, goal.ends * pending.unsqueeze(-1), goal.ends * held.unsqueeze(-1)
    cells = _all_places(torch.stack([each[chosen] for each in of_cells], 2)).mT
    return {
        "candidates": candidates,
        "objects": torch.stack(objects, -1)[chosen].half(),
        "places": torch.stack(places, -1).half(),
        "cells": torch.cat([cells, cells * notes.here[:, None, :, None]], -1).half(),
    }


def _left_to_do(goal: _Goal, optional: Tensor, notes: Notes) -> tuple[Tensor, Tensor]:
    """Where a wanted object can be picked, and where one may yet be found: both `[B, categories, receptacles]`."""
    amount = {name: goal.amounts == index for index, name in enumerate(AMOUNTS)}
    is_sourced, here = goal.sources.any(-1), notes.here[:, None, :_RECEPTACLES]
    counted = torch.where((is_sourced | amount["another"]).unsqueeze(-1), notes.added, notes.lying)
    in_place, every = (goal.ends * counted).sum(-1), amount["all"] | amount["away"]
    met = (in_place > goal.amounts * ~amount["another"]) & (goal.amounts <= AMOUNTS.index("another"))
    met |= (amount["holding"] & (notes.held > 0)) | (amount["near"] & (notes.lying * here).any(-1))
    met |= (optional > 0) & (optional * goal.wanted * met).any(1, keepdim=True)

    unmet, is_sourced = (goal.wanted * ~met).unsqueeze(-1), is_sourced.unsqueeze(-1)
    within = unmet * torch.where(is_sourced, goal.sources, 1 - goal.ends)
    # Enough may be at the destination already.
    unsearched = torch.where(is_sourced | every.unsqueeze(-1), within, unmet) * (
        1 - notes.searched[:, None, :_RECEPTACLES]
    )
    takeable = within * notes.lying.clamp(max=1)
    # The fewer places are left, the less an object needs to look like one that has not been found.
    is_lacking = ~(takeable.any(-1) | (every & (within * notes.first_lying).any(-1)) | goal.is_group)
    doubt, likeliest = (within * notes.doubt).max(-1)
    is_enough = doubt > LEAST_DOUBT + 0.5 * unsearched.mean(-1) ** 1.5
    return takeable + functional.one_hot(likeliest, _RECEPTACLES) * (is_lacking & is_enough).unsqueeze(-1), unsearched


def _likeliest_goal(reading: Reading, notes: Notes, flags: Tensors, marked: Tensors) -> _Goal:
    (wanted, is_group), amounts = _likeliest_objects(reading), reading.amount.argmax(-1)
    end_relation, source_relation = reading.end_relation.argmax(-1), reading.source_relation.argmax(-1)
    to_end, end_passed = _related(end_relation, marked["landmark"], flags["marker"], notes)
    to_source, source_passed = _related(source_relation, marked["source_landmark"], flags["source_marker"], notes)

    is_removal = (amounts == AMOUNTS.index("away")).unsqueeze(-1)
    # "A counter" makes each half as likely, and a removal has some source.
    named = (reading.sources > -1) | (is_removal & (reading.sources == reading.sources.amax(-1, keepdim=True)))
    told = torch.where(source_relation.unsqueeze(-1) > 0, to_source == to_source.amax(-1, keepdim=True), named)
    scores = reading.ends + _CERTAIN * (to_end - (is_removal & told).float())
    is_as_good = (scores > scores.amax(-1, keepdim=True) - _AS_GOOD) & ~told.any(-1, keepdim=True)
    ends = functional.one_hot((scores + _CERTAIN * is_as_good * notes.lying).argmax(-1), _RECEPTACLES)
    ends = ends * (amounts < AMOUNTS.index("holding")).unsqueeze(-1)

    told = told & (ends == 0)
    may_be_there = (notes.searched[:, None, :_RECEPTACLES] == 0) | (notes.first_lying > 0)
    sources = told & (may_be_there | is_removal | ((notes.doubt > LEAST_DOUBT) & ~is_group.unsqueeze(-1)))
    # "The fruit on the sofa" is not the fruit that turns out to be elsewhere.
    wanted = wanted * ~(is_group & told.any(-1) & ~sources.any(-1))
    each = wanted.unsqueeze(-1)
    passed = _all_places((each * (end_passed + source_passed)).amax(1))
    return _Goal(wanted, is_group, amounts, each * ends, each * sources, passed)


def _related(relations: Tensor, landmarks: Tensor, markers: Tensor, notes: Notes) -> tuple[Tensor, Tensor]:
    """How well each receptacle fits each category's relation, and what is passed on the way to one that is far."""
    marked = markers.unsqueeze(-1) * notes.first_lying.clamp(max=1)
    # In a swap, each object marks the other's place.
    anchors = landmarks[:, None, :_RECEPTACLES] + marked.sum(1, keepdim=True) - marked
    near = anchors.unsqueeze(1) @ notes.sides
    (left, right), (far_left, far_right) = near.unbind(1), (near @ notes.sides).unbind(1)
    was_open = notes.first_open[:, None, :_RECEPTACLES]
    fits = {"left": left, "right": right, "far_left": far_left, "far_right": far_right, "at": anchors, "away": -anchors}
    fits |= {
        "beside": left + right,
        "apart": -left - right,
        "open": anchors * was_open,
        "closed": anchors * (1 - was_open),
    }
    is_meant = {name: (relations == RELATIONS.index(name)).unsqueeze(-1) for name in fits}
    passed = is_meant["far_left"] * left + is_meant["far_right"] * right
    return torch.stack([is_meant[name] * fit for name, fit in fits.items()]).sum(0), passed


def _likeliest_objects(reading: Reading) -> tuple[Tensor, Tensor]:
    """Which are wanted, `[B, categories]`, and whether as a group, `[B, 1]`: their own logits and the size decide."""
    logits, order = reading.objects[..., 0].sort(-1, descending=True)
    members = (logits > 0).sum(1, keepdim=True).clamp(min=1)
    sizes = torch.cat([torch.arange(GROUP, device=logits.device).expand(len(logits), -1), members], 1)
    support = functional.pad(logits.cumsum(1), (1, 0)).gather(1, sizes)
    choice = (reading.size + support / 2).argmax(1, keepdim=True)
    return (order.argsort(1) < sizes.gather(1, choice)).float(), choice == GROUP


def _flags(reading: Reading) -> tuple[Tensors, Tensors]:
    """Those of objects and of places, by name."""
    objects, places = ((logits > 0).float().unbind(-1) for logits in (reading.objects, reading.places))
    return dict(zip(OBJECT_FLAGS, objects, strict=True)), dict(zip(PLACE_FLAGS, places, strict=True))


def _all_places(receptacles: Tensor) -> Tensor:
    return functional.pad(receptacles, (0, _PLACES - _RECEPTACLES))

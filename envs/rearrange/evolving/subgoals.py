"""A goal as a list of subgoals, which can be edited, put into words and parsed back."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from rollhouse.envs.rearrange.tasks.families import arranged, on
from rollhouse.envs.rearrange.tasks.task import Goal, Task

Kind = Literal["move", "remove", "keep", "open", "close", "go", "find"]
CARRIED = ("move", "remove")


class Subgoal(NamedTuple):
    """One thing that an instruction asks for."""

    kind: Kind
    thing: str = ""
    place: str = ""  # where a move ends, where a thing is removed from or kept, the door, or where to go
    source: str = ""  # where a move begins, if the words say so
    every: bool = False  # all instances
    described: bool = False  # the words don't name the thing


def places_of(task: Task, thing: str) -> list[str]:
    """The receptacle of each instance of a category, at the start."""
    return [place for category, place in task.objects if category == thing]


def subgoals_of(task: Task) -> tuple[Subgoal, ...] | None:
    """None where the goal is no plain list of things to do, or depends on a condition."""
    found = [_subgoal(task, part) for part in _conjuncts(task.goal) if part != {"holding": None}]
    subgoals = tuple(subgoal for subgoal in found if subgoal is not None)
    if task.condition or not subgoals or len(subgoals) < len(found):
        return None
    # "The pear from the sink", among other pears, is a move and a removal in the goal, and one subgoal in words.
    sources = {(subgoal.thing, subgoal.source) for subgoal in subgoals if subgoal.kind == "move"}
    subgoals = tuple(e for e in subgoals if e.kind != "remove" or (e.thing, e.place) not in sources)
    return subgoals if same_goal(with_subgoals(task, subgoals).goal, task.goal) else None


def with_subgoals(task: Task, subgoals: Sequence[Subgoal]) -> Task:
    """`task` with the goal that `subgoals` set in its scene, and the places that they reveal."""
    parts = [part for subgoal in subgoals for part in _facts(task, subgoal)]
    handles = any(subgoal.kind in (*CARRIED, "keep") for subgoal in subgoals)
    goal = arranged(*parts) if handles else parts[0] if len(parts) == 1 else {"all": parts}
    told = dict.fromkeys((e.thing, e.source if e.kind == "move" else e.place) for e in subgoals)
    return replace(task, goal=goal, told=tuple(pair for pair in told if pair in task.objects), condition=None)


def same_goal(first: Goal, second: Goal) -> bool:
    """Whether two goals have the same conjuncts, in any order."""
    one, other = ({json.dumps(part, sort_keys=True) for part in _conjuncts(goal)} for goal in (first, second))
    return one == other


def _conjuncts(goal: Goal) -> list[Goal]:
    return [leaf for part in goal["all"] for leaf in _conjuncts(part)] if "all" in goal else [goal]


def _subgoal(task: Task, part: Goal) -> Subgoal | None:
    match part:
        case {"on": {"object": thing, "at": place, "count": "all"}}:
            return Subgoal("move", thing, place, every=True)
        case {"on": {"object": thing, "at": place, "count": 1}} if (thing, place) in task.objects:
            return Subgoal("keep", thing, place)
        case {"on": {"object": thing, "at": place, "count": 1}}:
            return Subgoal("move", thing, place, next((at for category, at in task.told if category == thing), ""))
        case {"not": {"on": {"object": thing, "at": place, "count": 1}}} if places_of(task, thing).count(place) == 1:
            return Subgoal("remove", thing, place)
        case {"open": door} if door not in task.open:
            return Subgoal("open", place=door)
        case {"not": {"open": door}} if door in task.open:
            return Subgoal("close", place=door)
        case {"robot_at": place} if "drawer" not in place:
            return Subgoal("go", place=place)
        case {"near": thing}:
            return Subgoal("find", thing)
    return None


def _facts(task: Task, subgoal: Subgoal) -> list[Goal]:
    kind, thing, place, source, every, _ = subgoal
    if kind == "move":
        among_others = source and len(places := places_of(task, thing)) > 1 and places.count(source) == 1
        return [on(thing, place, "all" if every else 1), *([{"not": on(thing, source)}] if among_others else [])]
    simple: dict[str, Goal] = {
        "remove": {"not": on(thing, place)},
        "keep": on(thing, place),
        "open": {"open": place},
        "close": {"not": {"open": place}},
        "go": {"robot_at": place},
        "find": {"near": thing},
    }
    return [simple[kind]]

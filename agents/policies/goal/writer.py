"""The `open` split's writer, with further wording and more of what is slow to learn."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from rollhouse.envs.rearrange.tasks.families import on
from rollhouse.envs.rearrange.tasks.open_set.grammar import FOLDER
from rollhouse.envs.rearrange.tasks.open_set.instructions import Writer
from rollhouse.envs.rearrange.tasks.open_set.operators import Outline, Request
from rollhouse.envs.rearrange.tasks.open_set.requests import Said
from rollhouse.envs.rearrange.tasks.open_set.words import NAME, Phrase, Place
from rollhouse.envs.rearrange.tasks.scripts import enact
from rollhouse.envs.rearrange.tasks.staging import CONTAINERS, door_is, on_any
from rollhouse.envs.rearrange.tasks.task import Goal, Task
from rollhouse.envs.rearrange.world import DOORS, SURFACES

_WORDINGS = Path(__file__).with_name("wordings.toml")
GRAMMAR_FILES = [_WORDINGS, *sorted(FOLDER.glob("*.toml"))]
_FURTHER = 0.45  # the chance of a further wording, where there is one
_RENAMED = 0.12  # and of a further name
_STRESSED = 0.58  # the share of tasks that are replaced by one of these:
_KINDS = ("need", "need", "every", "spread", "several", "by_marker", "by_sorted", "twin_by_side", "twin_by_marker")
_STRESSES: list[tuple[Any, ...]] = [
    *[("conditional", Request("move"))] * 5,
    *[("", Request("scripted"))] * 7,
    *[("", Request("move", landmark=True)), ("", Request("move", described=True)), ("remark", Request("move"))] * 2,
    *[("", Request("move", landmark=True, located=True)), ("", Request("by_side")), ("", Request("move"))] * 2,
    *[("", Request(kind)) for kind in _KINDS],
    ("", Request("twin_by_side", landmark=True)),
    ("", Request("move", located=True)),
    ("", Request("move", sourced=True)),
    ("", Request("move"), Request("several")),
]
_ROLES = {"c d": CONTAINERS, "drawer other": CONTAINERS[1:], "s t": (*SURFACES, "chair")}


@cache
def _wordings() -> dict[str, Any]:
    return tomllib.loads(_WORDINGS.read_text("utf-8"))


def without_negations(check: Goal) -> tuple[Goal, bool]:
    """What is inside any `not`s, and whether that holds where `check` does."""
    holds = True
    while "not" in check:
        check, holds = check["not"], not holds
    return check, holds


class WideWriter(Writer):
    """A task's `meta` has its `clues`; `sources`, the places that the words leave open for a category; `group`, whether
    they may fit categories that its goal leaves out; and `negative`, whether the condition that they state first is
    that a door is closed or an object missing.
    """

    _group = _negative = _branches = False
    _clauses: tuple[tuple[str, bool], ...] = ()  # a condition's wordings, and whether each is negative

    def __init__(self, *stream: str | int) -> None:
        super().__init__(*stream)
        self._sources: dict[str, Sequence[str]] = {}

    def write(self, outline: Outline) -> str:
        frame = ""
        if self.chance(_STRESSED):
            frame, *requests = self.choice(_STRESSES)
            outline.requests = [replace(request) for request in requests]
            outline.style = self.choice(("plain",) * 8 + ("terse", "chatty"))
            outline.frame = frame if frame == "conditional" else ""
        text = self._with_remark(outline) if frame == "remark" else super().write(outline)
        stated = [(text.index(clause), negative) for clause, negative in self._clauses if clause in text]
        self._negative = min(stated, default=(0, False))[1]
        outline.frame = "conditional" if self._branches else outline.frame
        return text

    def task(self, instruction: str, **fields: Any) -> Task:
        meta = {"clues": self.clues, "sources": self._sources, "group": self._group, "negative": self._negative}
        return super().task(instruction, **fields | {"meta": meta})

    def look_for(self, category: str, at: str, places: Sequence[str]) -> None:
        if places != SURFACES:
            self._sources[category] = places
        super().look_for(category, at, places)

    def scripted(self, _: Request) -> Said:
        scripts, patterns = self.choice(list(_wordings()["scripts"].items()))
        roles = {"x": self.thing(), "y": self.thing()}
        for two, pool in _ROLES.items():
            roles |= zip(two.split(), self.shuffled(pool), strict=False)
        script, self._branches = self.choice(scripts.split(" / ")), " / " in scripts
        slots: dict[str, Any] = {role: self.mention(roles[role], the=0.85) for role in "xy"} | self.nouns(roles["x"])
        slots |= {f"{slot}y": noun for slot, noun in self.nouns(roles["y"]).items()}
        slots |= {role: self.named(name) for role, name in roles.items() if role not in slots}
        enact(self, re.sub(r"\w+", lambda word: roles.get(word[0], word[0]), script))
        return Said(self.say(patterns, **slots), "statement")

    def by_side(self, _: Request) -> Said:
        side, far = self.choice(("left", "right")), self.chance(0.35)
        clue, (at,) = self.neighbour(f"far_{side}" if far else side)
        return self._landmark("far" if far else "side", x=self._sent(Place("", clue.names)), at=at, side=side)

    def by_marker(self, _: Request) -> Said:
        at, y = self.marked_place()
        return self._landmark("marker", y=y, x=self._sent(Place("", [at])))

    def by_sorted(self, _: Request) -> Said:
        clue, at = self.one_of_sort()
        near = self._near("furniture", clue.relation == "beside")
        return self._landmark("sort", x=self._sent(Place("", clue.names)), at=at, sort=clue.sort, near=near)

    def twin_by_side(self, request: Request) -> Said:
        to, category, side = self.destination(request), self.thing(), self.choice(("left", "right"))
        clue, (at,) = self.neighbour(side, category)
        self.goal.append(on_any(category, to.names))
        self.one_of_two(category, clue.names[0], to)
        return self._landmark("twin_by_side", x=self.mention(category), at=at, side=side, to=to, **self.nouns(category))

    def twin_by_marker(self, request: Request) -> Said:
        to, category, is_meant = self.destination(request), self.thing(), self.chance(0.5)
        self.goal.append(on_any(category, to.names))
        y, near = self.beside_marker(category, to, is_meant), self._near("object", is_meant)
        return self._landmark("twin_by_marker", x=self.mention(category), y=y, near=near, to=to, **self.nouns(category))

    def _landmark(self, kind: str, **slots: Any) -> Said:
        return Said(self.say(_wordings()["landmarks"][kind], **slots), "statement")

    def _near(self, kind: str, is_true: bool) -> str:
        return ("" if is_true else "not ") + self.say(_wordings()["near"][kind])

    def name(self, category: str) -> str:
        return self._further_name(category) or super().name(category)

    def named(self, place: str) -> Place:
        usual, name = super().named(place), self._further_name(place)
        return Place(f"the {NAME.format(name)}", usual.names) if name else usual

    def _further_name(self, thing: str) -> str:
        names = _wordings()["names"].get(thing)
        return self.choice(names.split("|")) if names and self.chance(_RENAMED) else ""

    def group(self) -> dict[str, Any]:
        self._group = True
        return super().group()

    def clear(self, request: Request) -> Said:
        self._group = True
        return super().clear(request)

    def say(self, patterns: Any, **slots: Any) -> str:
        if isinstance(patterns, str) and patterns in _wordings()["rules"] and self.chance(_FURTHER):
            patterns = _wordings()["rules"][patterns]
        return super().say(patterns, **slots)

    def ask(self, table: str, **slots: Any) -> Said:
        if table in _wordings()["requests"] and not self.mood and self.chance(_FURTHER):
            return Said(self.say(_wordings()["requests"][table], **slots), "statement")
        return super().ask(table, **slots)

    def entry(self, category: str, field: str) -> str:
        if field == "looks" and category in _wordings()[field] and self.chance(_FURTHER):
            words = (self.choice(options.split("|")) for options in _wordings()[field][category])
            return self.say(_wordings()["cued"][field], **dict(zip(("telling", "other", "kind"), words, strict=True)))
        if field in ("needs", "uses") and self.chance(_FURTHER):
            return self.say(_wordings()["cued"][field], cue=self.choice(_wordings()["cues"][category].split("|")))
        return super().entry(category, field)

    def _with_remark(self, outline: Outline) -> str:
        category, at = self.thing(), self.somewhere()
        self.put(category, at.names[0])
        remark = self.say("remark", y=self.mention(category, the=0.7), at=at)
        joint = self.choice((". ", ". ", ". ", ", and ", ", but ", "; ", ". anyway, ", ". now ", ". just "))
        return joint.join(self.shuffled([remark, super().write(outline)]))

    def _not_done(self, request: Request) -> str:
        """Its doors get no label: one that is not to be closed need not be opened."""
        before = len(self.goal)
        text = super()._not_done(request)
        self.goal[before:] = [part for part in self.goal[before:] if "on" in part]
        return text

    def _condition(self, holds: bool) -> tuple[str, str]:
        clauses = super()._condition(holds)
        negative = without_negations(self.checks[-1])[1] != holds
        self._clauses = (clauses[0], negative), (clauses[1], not negative)
        return clauses

    def _framed(self, request: Request, frame: str, optional: bool) -> str:
        if frame != "conditional" or request.kind != "move" or self.chance(0.35):
            return super()._framed(request, frame, optional)
        kind = self.choice(("objects",) * 5 + ("door",) * 3 + ("places", "found"))
        holds, to = self.chance(0.5), self.somewhere()
        slots = self._if_found(holds, to) if kind == "found" else self._if_stated(holds, to, kind)
        self.moves += 1
        return self.say(_wordings()["conditions"][kind], **slots)

    def _if_stated(self, holds: bool, to: Place, kind: str) -> dict[str, Any]:
        if kind == "door" or self.chance(0.6):
            slots = self._door_condition(holds)
        else:
            slots = dict(zip("cd", self._condition(holds), strict=True))
        other = self.somewhere(to.names) if kind == "places" else to
        done = self._sent(to)
        if kind == "places":
            return slots | {"x": done, "to": to if holds else other, "at": other if holds else to}
        self.bystander(to.names)
        kept = self.mention(self.objects[-1][0])
        return slots | {"x": done if holds else kept, "y": kept if holds else done, "to": to}

    def _door_condition(self, holds: bool) -> dict[str, Any]:
        door, says_open = self.place((*DOORS, *["fridge"] * 7), reserve=True), self.chance(0.6)
        self.doors[door] = says_open == holds
        self.checks.append(door_is(door, self.doors[door]))
        states = "open", self.choice(("closed", "shut"))
        (s, t), at = states if says_open else states[::-1], self._door(door)
        c = self.say("is_open" if says_open else "not_open", at=at) if self.chance(0.4) else f"{at} is {s}"
        self._clauses = (c, not says_open), (s, not says_open), (t, says_open)
        return {"c": c, "d": self.say(["[it is|it's|{at} is] {t}"], at=at, t=t), "at": at, "s": s, "t": t}

    def _if_found(self, found: bool, to: Place) -> dict[str, Any]:
        category, at = self.thing(), self.somewhere(to.names, reserve=True)
        fact = on(category, at.names[0])
        self.checks.append(fact if found else {"not": fact})
        if found:
            self.put(category, at.names[0], told=True)
            self.goal.append(on(category, to.names[0]))
            self.bystander(to.names)
        y = self.mention(self.objects[-1][0]) if found else self._sent(to)
        return {"x": self.mention(category, the=0.0), "y": y, "at": at, "to": to}

    def _sent(self, to: Place) -> Phrase:
        """An object that must go `to` a place. It is mentioned as one that must stay would be."""
        category = self.thing()
        self.hide(category, to.names)
        self.goal.append(on(category, to.names[0]))
        return self.mention(category)

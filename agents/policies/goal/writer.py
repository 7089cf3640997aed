"""The `open` split's writer, with further wording and more of what is slow to learn."""

import tomllib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from rollhouse.envs.rearrange.scene.apartments import TRAIN_APARTMENTS, neighbours
from rollhouse.envs.rearrange.tasks.families import on
from rollhouse.envs.rearrange.tasks.open_set.instructions import Writer
from rollhouse.envs.rearrange.tasks.open_set.operators import Outline, Request
from rollhouse.envs.rearrange.tasks.open_set.requests import Said
from rollhouse.envs.rearrange.tasks.open_set.words import Phrase, Place
from rollhouse.envs.rearrange.tasks.staging import door_is
from rollhouse.envs.rearrange.tasks.task import Goal, Task
from rollhouse.envs.rearrange.world import DOORS

WORDINGS = Path(__file__).with_name("wordings.toml")
_FURTHER = 0.35  # the chance of a further wording, where there is one
_STRESSED = 0.45  # the share of tasks that are replaced by one of these:
_STRESSES: list[tuple[Any, ...]] = [
    *[("conditional", Request("move"))] * 5,
    *[("", Request("move", landmark=True)), ("", Request("move", described=True)), ("remark", Request("move"))] * 2,
    *[("", Request(kind)) for kind in ("need", "need", "every", "spread", "several", "by_side", "by_marker")],
    ("", Request("move"), Request("several")),
]


@cache
def _wordings() -> dict[str, Any]:
    return tomllib.loads(WORDINGS.read_text("utf-8"))


def without_negations(check: Goal) -> tuple[Goal, bool]:
    """What is inside any `not`s, and whether that holds where `check` does."""
    holds = True
    while "not" in check:
        check, holds = check["not"], not holds
    return check, holds


class WideWriter(Writer):
    """A task's `meta` has `group`, whether its words may fit categories that its goal leaves out, and `negative`,
    whether the condition that it states first is that a door is closed or an object missing.
    """

    _group = _negative = False
    _clauses: tuple[tuple[str, bool], ...] = ()  # a condition's wordings, and whether each is negative

    def write(self, outline: Outline) -> str:
        frame = ""
        if self.chance(_STRESSED):
            frame, *requests = self.choice(_STRESSES)
            outline.requests, outline.style = [replace(request) for request in requests], "plain"
            outline.frame = frame if frame == "conditional" else ""
        text = self._with_remark(outline) if frame == "remark" else super().write(outline)
        stated = [(text.index(clause), negative) for clause, negative in self._clauses if clause in text]
        self._negative = min(stated, default=(0, False))[1]
        return text

    def task(self, instruction: str, **fields: Any) -> Task:
        return super().task(instruction, **fields | {"meta": {"group": self._group, "negative": self._negative}})

    def by_side(self, _: Request) -> Said:
        self.apartment, side = self.choice(TRAIN_APARTMENTS), self.choice((0, 1))
        mark, end = self.choice([(name, two[side]) for name, two in neighbours(self.apartment).items() if two[side]])
        self.use([mark, str(end)])
        self.checks.append({"robot_at": mark})
        slots = {"x": self._sent(Place("", [str(end)])), "at": self.named(mark), "side": ("left", "right")[side]}
        return Said(self.say(_wordings()["landmarks"]["side"], **slots), "statement")

    def by_marker(self, _: Request) -> Said:
        to = self.by_object()
        y = self.mention(self.objects[-1][0], the=1.0)
        return Said(self.say(_wordings()["landmarks"]["marker"], y=y, x=self._sent(to)), "statement")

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

"""A rule-based parser from an instruction to its goal, which checks that a rewording kept the meaning.

It knows the names, the grammar's descriptions and some cue words, and no template. It rejects what it can't parse.
"""

import re
from functools import cache
from typing import NamedTuple

from rollhouse.envs.rearrange.evolving.grammar import grammar
from rollhouse.envs.rearrange.evolving.subgoals import Subgoal, places_of, same_goal, with_subgoals
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.envs.rearrange.tasks.wording import THINGS
from rollhouse.envs.rearrange.world import DOORS, PLACES

_NOT = r"(?:n't|\bnot|\bnever|\bwithout)"
_KEEP = re.compile(rf"\b(alone|untouched|stays?|remains?)\b|{_NOT} (mov|touch|disturb)")
_REMOVE = re.compile(
    rf"\b(away|else|elsewhere|remove|clear|rid|other (place|spot)|different|another|anywhere but|no)\b|{_NOT} (want|be)"
)
_SWAP = re.compile(r"\b(swap|switch|exchange|trade|change places|other way|each other)")
_DOUBT = re.compile(rf"{_NOT}\b(?! know)|\b(if(?! you could)|unless|except|or|neither|nor|(two|three|some|both) _)\b")
_DOOR_STATE = re.compile(r"\b(open|clos|shut)")
_EVERY = re.compile(r"\b(all|every|each)( of| the| our| my| last| single)* $")
_LEAVING = re.compile(r"\b(from|off|out of|off of) (the |my |our )?$")
_ARRIVING = re.compile(r"(\b(to|onto|into|for)|->) (the |my |our )?$")
_WALKING = re.compile(r"\b(go|walk|head)( over)? to (the )?$")


class _Mention(NamedTuple):
    name: str
    is_place: bool
    before: str  # the sentence up to it
    described: bool


def matches(task: Task) -> bool:
    """Whether the task's words ask for its goal."""
    return reworded(task, task.instruction) is not None


def reworded(task: Task, text: str) -> Task | None:
    """`task` with the places that `text` reveals, or None if that asks for another goal."""
    subgoals = read(task, text)
    found = with_subgoals(task, subgoals) if subgoals else None
    return found if found and same_goal(found.goal, task.goal) else None


def skeleton(text: str) -> str:
    """The template that a text fills, whichever things and places fill it."""
    bare = _names().sub(lambda name: "P" if _lexicon()[name[0]][1] else "X", _plain(text))
    return re.sub(r"\b(?:an?|the|my|it|them|is|are)\b|\b(?:in|on|into|onto|off|out of)(?= the P)|\W+", "", bare)


def read(task: Task, text: str) -> list[Subgoal] | None:
    """The subgoals that `text` asks for in the task's scene."""
    done: list[Subgoal] = []
    waiting: list[Subgoal] = []  # moves whose end is yet to come
    end = ""  # the latest
    for sentence in re.split(r"[.;?!]", _plain(text)):
        mentions = [
            _Mention(*_lexicon()[name[0]][:2], sentence[: name.start()], _lexicon()[name[0]][2])
            for name in _names().finditer(sentence)
        ]
        things = [mention for mention in mentions if not mention.is_place]
        cues = _names().sub("_", sentence)
        if any(not places_of(task, thing.name) for thing in things):
            return None
        if things and _KEEP.search(cues):
            kept = [Subgoal("keep", thing.name, places_of(task, thing.name)[0]) for thing in things]
            if {mention.name for mention in mentions if mention.is_place} - {subgoal.place for subgoal in kept}:
                return None
            done += kept
            continue
        if not things and not waiting and (states := _DOOR_STATE.findall(cues)):
            doors = [m.name for m in mentions if m.name in DOORS] or [e.place for e in done[-1:] if e.place in DOORS]
            opens = (states[-1] == "open") != bool(re.search(rf"{_NOT} (leave|stay|be|keep)", cues))
            done = [e for e in done if e.kind not in ("open", "close") or e.place not in doors]
            done += [Subgoal("open" if opens else "close", place=door) for door in doors]
            continue
        removing, swapping = _REMOVE.search(cues), _SWAP.search(cues)
        if _DOUBT.search(cues) and not removing and not swapping:
            return None
        if (bound := _bind(task, mentions, waiting, done)) is None:
            return None
        waiting, end = bound[0], bound[1] or end
        if swapping and len(waiting) == 2 and all(subgoal.source for subgoal in waiting):
            done += [one._replace(place=other.source) for one, other in (waiting, waiting[::-1])]
            waiting = []
        elif waiting and all(subgoal.source for subgoal in waiting) and (removing or _only_off(cues, mentions)):
            done += [Subgoal("remove", subgoal.thing, subgoal.source) for subgoal in waiting]
            waiting = []
        elif removing and things and re.search(rf"{_NOT}\b|\bno\b", cues):
            return None
    if waiting and end:
        return [*done, *(subgoal._replace(place=end) for subgoal in waiting)]
    if waiting:
        return done + [Subgoal("remove", e.thing, e.source) if e.source else Subgoal("find", e.thing) for e in waiting]
    if end and not any(subgoal.place == end for subgoal in done):
        done.append(Subgoal("go", place=end))
    return done


def _bind(
    task: Task, mentions: list[_Mention], waiting: list[Subgoal], done: list[Subgoal]
) -> tuple[list[Subgoal], str] | None:
    """Gives each thing of a sentence its places. Returns the moves that still lack an end, and the last end."""
    waiting, end, announced, source = list(waiting), "", False, ""
    # "Put the pear on the sofa. It is in the sink": only a sentence without things speaks of an earlier one's.
    earlier = 0 if all(mention.is_place for mention in mentions) else len(done)
    for index, mention in enumerate(mentions):
        name, is_place, before, described = mention
        if not is_place:
            if not any(subgoal.thing == name for subgoal in waiting):
                every = bool(_EVERY.search(before))
                waiting.append(Subgoal("move", name, source=source, every=every, described=described))
            source = ""
            continue
        following = next((other.name for other in mentions[index:] if not other.is_place), "")
        arriving = _ARRIVING.search(before) and not _WALKING.search(before)
        latest = waiting or [subgoal for subgoal in done[earlier:] if subgoal.kind == "move" and not following]
        if not arriving and latest and not latest[-1].every and (latest[-1].thing, name) in task.objects:
            (waiting or done)[-1] = latest[-1]._replace(source=name)
        elif not arriving and all(subgoal.source for subgoal in waiting) and (following, name) in task.objects:
            source = name
        elif _LEAVING.search(before):
            return None
        else:
            if announced or not waiting:  # "The sofa needs a pear, and the sink a cup."
                done += [subgoal._replace(place=end) for subgoal in waiting]
                announced = True
            else:
                done += [subgoal._replace(place=name) for subgoal in waiting]
            waiting, end = [], name
    if announced:
        done += [subgoal._replace(place=end) for subgoal in waiting]
    return [] if announced else waiting, end


def _only_off(cues: str, mentions: list[_Mention]) -> bool:
    return bool(re.search(r"\b(off|out of) the _", cues)) and sum(mention.is_place for mention in mentions) == 1


def _plain(text: str) -> str:
    return " ".join(text.lower().replace("’", "'").replace("_", " ").split())


@cache
def _lexicon() -> dict[str, tuple[str, bool, bool]]:
    """For each phrase: what it stands for, whether that is a place, and whether it is a description."""
    entries = {place.replace("_", " "): (place, True, False) for place in PLACES[:-1]}
    entries |= {"refrigerator": ("fridge", True, False), "couch": ("sofa", True, False), "lego": ("lego", False, False)}
    for category, thing in THINGS.items():
        entries |= {form.lower(): (category, False, False) for form in (thing.noun, thing.one, thing.many)}
        entries |= dict.fromkeys(grammar()["descriptions"].get(category, ()), (category, False, True))
    return entries


@cache
def _names() -> re.Pattern[str]:
    phrases = sorted(_lexicon(), key=len, reverse=True)
    modal = r"(?<!\bi )(?<!\byou )can(?! you\b| stay\b|'t)"
    return re.compile(r"\b(?:" + "|".join(modal if p == "can" else re.escape(p) for p in phrases) + r")\b")

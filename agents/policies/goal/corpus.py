"""Instructions labelled with their goals, from which the reader learns."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from rollhouse.agents.policies.goal.writer import WORDINGS, WideWriter, without_negations
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.rearrange.experts import SEARCH_ORDER
from rollhouse.envs.rearrange.scene.apartments import neighbours
from rollhouse.envs.rearrange.tasks.cache import cached_tensors
from rollhouse.envs.rearrange.tasks.clauses import facts
from rollhouse.envs.rearrange.tasks.open_set.generation import numbered_tasks
from rollhouse.envs.rearrange.tasks.open_set.grammar import FOLDER
from rollhouse.envs.rearrange.tasks.task import Goal, Task
from rollhouse.envs.rearrange.tasks.training import training_set
from rollhouse.envs.rearrange.world import CATEGORIES, PLACES, RECEPTACLES

OBJECT_FLAGS = ("wanted", "marker", "asked", "optional")  # a marker gives a place, and a condition asks about an object
PLACE_FLAGS = ("landmark", "asked_door", "asked_inside", "stand", "open", "shut")
AMOUNTS = (1, 2, 3, 4, "all", "holding", "near")
GROUP = 4  # the last class of `size`, after 0 to 3 wanted categories
TRAIN_SHARE = 0.06  # of the split "train", beside wide wording

_WORD = re.compile(r"[^\W\d_]+|\d+|[^\w\s]")
_OBJECT, _PLACE = ({name: index for index, name in enumerate(names)} for names in (CATEGORIES, PLACES))


def split_words(text: str) -> list[str]:
    """Lower-case words, numbers and marks."""
    return _WORD.findall(text.lower().replace("’", "'").replace("n't", " not"))


def load_corpus(size: int) -> Tensors:
    """About `size` instructions, from the shortest: the fields of `label`, and `words` as indices of `vocabulary`.

    That is UTF-8, a word to a line. Index 0 pads.
    """

    def generate() -> Tensors:
        plain = round(TRAIN_SHARE * size)
        wide = numbered_tasks(size - plain, partial(WideWriter, "goal reader")).values()
        return _tabulate([*wide, *map(training_set().task, range(plain))])

    return cached_tensors(f"goal-reader-{size}", generate, [WORDINGS, *sorted(FOLDER.glob("*.toml"))])


def _tabulate(tasks: list[Task]) -> Tensors:
    texts = [split_words(task.instruction) for task in tasks]
    counts = Counter(word for words in texts for word in words)
    # Most distinct words are typos that occur once, and each would cost a pass of the language model.
    kept = [row for row, words in enumerate(texts) if all(counts[word] > 1 for word in words)]
    kept.sort(key=lambda row: len(texts[row]))
    ids = {word: index for index, word in enumerate(dict.fromkeys(["", *(w for row in kept for w in texts[row])]))}
    words = np.zeros((len(kept), len(texts[kept[-1]])), np.int32)
    for line, row in zip(words, kept, strict=True):
        line[: len(texts[row])] = [ids[word] for word in texts[row]]
    vocabulary = torch.frombuffer(bytearray("\n".join(ids).encode()), dtype=torch.uint8)
    return label(tasks[row] for row in kept) | {"words": torch.from_numpy(words), "vocabulary": vocabulary}


def label(tasks: Iterable[Task]) -> Tensors:
    """The tasks' goals and scenes, as int16. Sets of flags and of places are bit masks.

    `objects`, `amount`, `ends`, `sources` and `lying` are `[tasks, categories]`, `places` is `[tasks, places]` and
    `sides` `[tasks, 2 * receptacles]`. `holds` is whether the door asked about is open or the object there, or else -1.
    `WideWriter` explains `negative`.
    """
    rows = [_Labels(task).fields() for task in tasks]
    return {name: torch.from_numpy(np.array([row[name] for row in rows], np.int16)) for name in rows[0]}


class _Labels:
    def __init__(self, task: Task) -> None:
        self.task, self.holds = task, -1
        self.objects, self.amount, self.ends, self.sources, self.barred = ([0] * len(CATEGORIES) for _ in range(5))
        self.places = [0] * (len(PLACES) - 1)  # all but the start
        for part in task.goal.get("all", [task.goal]):
            self._add_goal(part)
        for category, at in task.told:
            self.sources[_OBJECT[category]] |= 1 << _PLACE[at] & ~self.ends[_OBJECT[category]]
        checks = list(task.condition["all"]) if task.condition else []
        if task.family == "conditional":
            self._add_condition(checks.pop(0))
        self._add_checks(checks)

    def fields(self) -> dict[str, Any]:
        task, meta, lying = self.task, self.task.meta or {}, [0] * len(CATEGORIES)
        for category, at in task.objects:
            lying[_OBJECT[category]] |= 1 << _PLACE[at]
        for index, barred in enumerate(self.barred):
            if barred and not self.ends[index]:  # a removal ends where the expert would put it
                self.ends[index] = next(bit for at in SEARCH_ORDER if not barred & (bit := 1 << _PLACE[at]))
        wanted = sum(flags & 1 for flags in self.objects)
        beside = neighbours(task.apartment) if task.apartment is not None else {}
        sides = [beside.get(name, (None, None))[side] for side in range(2) for name in RECEPTACLES]
        return {
            **{name: getattr(self, name) for name in ("objects", "amount", "ends", "sources", "places", "holds")},
            "lying": lying,
            "negative": meta.get("negative", False),
            "sides": [1 << _PLACE[name] if name else 0 for name in sides],
            "size": GROUP if wanted and meta.get("group") else min(wanted, GROUP),
        }

    def _flag_object(self, category: str, flag: str) -> int:
        self.objects[_OBJECT[category]] |= 1 << OBJECT_FLAGS.index(flag)
        return _OBJECT[category]

    def _flag_place(self, place: str, flag: str) -> None:
        self.places[_PLACE[place]] |= 1 << PLACE_FLAGS.index(flag)

    def _add_goal(self, part: Goal) -> None:
        leaves = list(facts(part))
        choices = {operand["object"] for fact, operand in leaves if fact == "on"}
        for category in choices if len(choices) > 1 else ():
            self._flag_object(category, "optional")
        for fact, operand in leaves:
            if fact == "on":
                self._add_placement(operand["object"], operand["at"], operand["count"], "not" in part)
            elif fact in ("open", "robot_at"):
                self._flag_place(operand, "stand" if fact == "robot_at" else "shut" if "not" in part else "open")
            elif operand is not None:
                self.amount[self._flag_object(operand, "wanted")] = AMOUNTS.index(fact)

    def _add_placement(self, category: str, at: str, count: Any, negated: bool) -> None:
        index, there = _OBJECT[category], self.task.objects.count((category, at))
        if negated and count == 1:
            self.barred[index] |= 1 << _PLACE[at]
            if there and (there > 1 or not self.ends[index]):  # the words say "all" or "off", and no number
                self.amount[self._flag_object(category, "wanted")] = AMOUNTS.index("all")
        elif not negated and (count == "all" or count > there):
            self.amount[self._flag_object(category, "wanted")] = AMOUNTS.index(
                count if count == "all" else count - there
            )
            self.ends[index] |= 1 << _PLACE[at]

    def _add_condition(self, check: Goal) -> None:
        check, self.holds = without_negations(check)
        for fact, operand in facts(check):
            if fact == "open":
                self._flag_place(operand, "asked_door")
            else:
                self._flag_place(operand["at"], "asked_inside")
                self._flag_object(operand["object"], "asked")

    def _add_checks(self, checks: list[Goal]) -> None:
        """What must be looked at: landmarks, markers, and sources such as "a counter"."""
        previous = ""
        for fact, operand in facts({"all": checks}):
            if fact == "robot_at":
                # The piece that is passed on the way from a landmark is not mentioned.
                if previous not in neighbours(self.task.apartment or 0)[operand]:
                    self._flag_place(operand, "landmark")
                previous = operand
            elif fact == "open":
                continue
            elif self.objects[index := _OBJECT[operand["object"]]] & 1 and self.task.family != "swap":
                self.sources[index] |= 1 << _PLACE[operand["at"]]
            else:
                self._flag_object(operand["object"], "marker")

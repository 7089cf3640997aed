"""The tasks of the `open` split. Each follows from its number alone, so one becomes a `Task` only when asked for."""

import gc
import re
from collections.abc import Callable
from functools import cache, partial
from itertools import count, islice
from math import prod

import torch

from rollhouse.engine.tensors import Tensors
from rollhouse.envs.rearrange.scene.apartments import TRAIN_APARTMENTS
from rollhouse.envs.rearrange.tasks.cache import cached_tensors
from rollhouse.envs.rearrange.tasks.clauses import facts, named_categories
from rollhouse.envs.rearrange.tasks.draws import DeadEnd
from rollhouse.envs.rearrange.tasks.evaluation import SPLITS, STAGES, evaluation_tasks
from rollhouse.envs.rearrange.tasks.open_set.grammar import FOLDER
from rollhouse.envs.rearrange.tasks.open_set.instructions import Writer
from rollhouse.envs.rearrange.tasks.open_set.operators import evolved_outline
from rollhouse.envs.rearrange.tasks.table import INSTRUCTION_BYTES, TaskSet, TaskTable, tabulate
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.envs.rearrange.tasks.wording import FURNITURE, TEMPLATES, THINGS, templates
from rollhouse.envs.rearrange.world import DOORS, MAX_STEPS

VERSION = 2  # rises whenever the tasks change
OPEN_TASKS = 80_000
# Every step of a batch pays for its largest goal.
_MAX_CATEGORIES, _MAX_CLAUSES = 4, 11
_OPEN_WRITER = partial(Writer, "open")
_MARKED = re.compile("\x01.*?\x02")
_WORD = re.compile(r"\w+")
_FILLERS = frozenset(_WORD.findall("a an the my our it them is are in on into onto off out of door"))


@cache
def open_set() -> TaskSet:
    """The whole split."""
    data = [*sorted(FOLDER.glob("*.toml")), *(TEMPLATES / f"{stage}.toml" for stage in ("train", *STAGES))]
    tensors = cached_tensors(f"open-v{VERSION}", _generate, data)
    numbers = tensors.pop("number")
    table = TaskTable.from_tensors(tensors)
    return TaskSet(table, ("open",) * len(numbers), tuple(TRAIN_APARTMENTS), lambda i: draft(int(numbers[i]))[0])


def draft(number: int, new_writer: Callable[[int], Writer] = _OPEN_WRITER) -> tuple[Task, str]:
    """The task with this number, and its template. Raises `DeadEnd` for a number that has none."""
    writer = new_writer(number)
    outline = evolved_outline(writer)
    marked = writer.write(outline)
    text = writer.typed(marked, outline.style == "terse")
    if len(text) > INSTRUCTION_BYTES or not _is_small(writer):
        raise DeadEnd
    family = outline.frame or outline.requests[0].kind
    task = writer.task(text, id=f"open/{number}", split="open", family=family, meta={"operators": outline.applied})
    return task, _template(marked)


def numbered_tasks(size: int, new_writer: Callable[[int], Writer] = _OPEN_WRITER) -> dict[int, Task]:
    """The first tasks of the split. A draft with a test or validation template or description is left out."""
    nouns = [form for thing in THINGS.values() for form in (thing.many, thing.one, thing.noun)]
    nouns += [place.noun for place in FURNITURE.values()] + ["refrigerator", "couch"]
    names = re.compile(rf"\b({'|'.join(sorted(nouns, key=len, reverse=True))})\b", re.IGNORECASE)
    tests = (task for stage in STAGES for split in SPLITS for task in evaluation_tasks(stage, split))
    held_out = {_template(names.sub("\x01\x02", task.instruction)) for task in tests}
    looks = (templates(stage)["referring_expressions"]["looks"].values() for stage in STAGES)
    descriptions = [text.lower() for stage in looks for texts in stage for text in texts]

    def kept(number: int) -> tuple[int, Task] | None:
        try:
            task, template = draft(number, new_writer)
        except DeadEnd:
            return None
        copied = template in held_out or any(map(task.instruction.lower().__contains__, descriptions))
        return None if copied else (number, task)

    return dict(islice(filter(None, map(kept, count())), size))


def _generate() -> Tensors:
    collecting = gc.isenabled()
    gc.disable()  # it would keep walking over the tasks, which have no cycles
    try:
        tasks = numbered_tasks(OPEN_TASKS)
        return tabulate(list(tasks.values())).table.tensors() | {"number": torch.tensor(list(tasks))}
    finally:
        if collecting:
            gc.enable()


def _is_small(writer: Writer) -> bool:
    """Whether the goal is within the limits, and the searching expert surely has the steps for it and for `stop`."""
    goal = {"all": writer.goal}
    ways = prod(len(part["any"]) if "any" in part else _MAX_CLAUSES if "near" in part else 1 for part in writer.goal)
    looks = {each["at"] if fact == "on" else each for fact, each in facts({"all": writer.checks})}
    doors = sum(fact != "on" for fact, _ in facts(goal))
    openings = len(writer.used.intersection(DOORS))
    steps = 4 * writer.moves + writer.search_steps + len(looks) + 2 * doors + openings
    return ways <= _MAX_CLAUSES and steps < MAX_STEPS and len(named_categories(goal)) <= _MAX_CATEGORIES


def _template(marked: str) -> str:
    """What is left of an instruction without its names, little words and punctuation."""
    return "".join([word for word in _WORD.findall(_MARKED.sub("X", marked.lower())) if word not in _FILLERS])

"""Reading and writing a task file: JSON Lines, or one JSON array."""

import json
import os
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NoReturn

from rollhouse.envs.rearrange.tasks.clauses import Clause
from rollhouse.envs.rearrange.tasks.families import FAMILIES
from rollhouse.envs.rearrange.tasks.parsing import parse_task
from rollhouse.envs.rearrange.tasks.reachability import TaskError, feasible_clauses, with_plans
from rollhouse.envs.rearrange.tasks.splits import shipped_tasks
from rollhouse.envs.rearrange.tasks.table import TaskSet, tabulate
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.envs.rearrange.world import MAX_STEPS
from rollhouse.errors import InputError
from rollhouse.records import json_records
from rollhouse.stored import write_new
from rollhouse.text_files import MAX_FILE_BYTES

MAX_TASKS = 150_000
MAX_TASK_LENGTH = 65_536
MAX_JSON_DEPTH = 64
MAX_FILE_CLAUSES = 500_000
_LONGEST_PLAN = 400  # enough to move every object of a full scene


def load_tasks(source: str | os.PathLike[str], limit: int | None = None, seed: int = 0) -> list[Task]:
    """The tasks of a file, or of a shipped split by its name. With a `limit`, so many drawn at random, in order."""
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1, not {limit}")
    if isinstance(source, str) and not os.path.isfile(source) and re.fullmatch(r"\w+(/\w+)?", source):
        found = shipped_tasks(source, frozenset(FAMILIES))
    else:
        found = read_tasks(source, MAX_STEPS)
    total = len(found.splits)
    return [found.task(index) for index in sorted(random.Random(seed).sample(range(total), min(limit or total, total)))]


def save_tasks(tasks: Sequence[Task], path: str | os.PathLike[str]) -> None:
    """Write a new task file."""
    if not 0 < len(tasks) <= MAX_TASKS:
        raise InputError(f"a task file holds 1 to {MAX_TASKS:,} tasks, and there are {len(tasks):,}")
    data = "".join(json.dumps(task.record(), ensure_ascii=False) + "\n" for task in tasks).encode()
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{len(tasks):,} tasks would be larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    write_new(path, data)


def read_tasks(path: str | os.PathLike[str], step_limit: int) -> TaskSet:
    """The tasks of a file, each of which the planner solves within `step_limit` steps."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"tasks must be the path of a task file, not {path!r}")
    name, records = os.fspath(path), _records(os.fspath(path))
    tasks: list[Task] = []
    goals: list[tuple[Clause, ...]] = []
    distinct_goals: set[tuple[Clause, ...]] = set()
    line_of: dict[str, int] = {}
    clauses = 0
    for number, text in records:
        with _at_line(name, number):
            task = parse_task(_decode(text))
            if task.id in line_of:
                raise InputError(f"the id {task.id!r} is already used on line {line_of[task.id]}")
            line_of[task.id] = number
            goal = feasible_clauses(task)
            clauses += 0 if goal in distinct_goals else len(goal)
            if clauses > MAX_FILE_CLAUSES:
                raise InputError(f"the goals so far have more than {MAX_FILE_CLAUSES:,} ways to be met; split the file")
        distinct_goals.add(goal)
        tasks.append(task)
        goals.append(goal)
    try:
        return with_plans(tabulate(tasks, goals), goals, min(step_limit, _LONGEST_PLAN))
    except TaskError as error:
        raise InputError(f"{name}, line {records[error.task][0]}: {error}") from None


@contextmanager
def _at_line(name: str, number: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}, line {number}: {error}") from None


def _records(name: str) -> list[tuple[int, str]]:
    """Each task's JSON, with the line that it starts on."""
    records = list(islice(json_records(name, "task file", "tasks"), MAX_TASKS + 1))
    if not records:
        raise InputError(f"{name} has no tasks")
    if len(records) > MAX_TASKS:
        raise InputError(f"{name}, line {records[-1][0]}: the limit is {MAX_TASKS:,} tasks in a file")
    return records


def _decode(text: str) -> Any:
    if len(text) > MAX_TASK_LENGTH:
        raise InputError(f"the task has {len(text):,} characters, and the limit is {MAX_TASK_LENGTH:,}")
    try:
        record = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)
        _check_depth(record)
        if "\\u" in text:
            json.dumps(record, ensure_ascii=False).encode()
    except InputError:
        raise
    except RecursionError:
        raise _too_deep() from None
    except UnicodeEncodeError:
        raise InputError("a \\u escape gives half of a surrogate pair, which is not text") from None
    except ValueError:
        raise InputError("a number has too many digits") from None
    return record


def _check_depth(record: Any) -> None:
    level = [record]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return
        level = [part for value in containers for part in (value.values() if isinstance(value, dict) else value)]
    raise _too_deep()


def _too_deep() -> InputError:
    return InputError(f"the JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise InputError(f"the key {key[:80]!r} appears twice in one object")
        fields[key] = value
    return fields


def _refuse_constant(constant: str) -> NoReturn:
    raise InputError(f"not valid JSON: {constant} is not a number")

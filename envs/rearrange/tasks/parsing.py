"""From one decoded record of a task file to a `Task`. Every error is an `InputError` that names the field."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from rollhouse.engine.text import plain_text
from rollhouse.envs.rearrange.tasks.clauses import facts
from rollhouse.envs.rearrange.tasks.table import INSTRUCTION_BYTES
from rollhouse.envs.rearrange.tasks.task import FORMAT_VERSION, Goal, Placement, Task
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, MAX_OBJECTS, PLACES, RECEPTACLES, SLOTS, SPOTS
from rollhouse.errors import InputError, unknown_name
from rollhouse.records import as_number, squash

MAX_GOAL_DEPTH = 16
MAX_GOAL_FACTS = 128
MAX_NAME_LENGTH = 200
DEFAULT_SPLIT = "custom"

_REQUIRED = ("id", "instruction", "objects", "goal")
_OPTIONAL = ("version", "split", "family", "open", "told", "condition", "apartment", "meta")
_OPERATORS = ("all", "any", "not", "on", "holding", "robot_at", "near", "open")
_NAMES = {"category": CATEGORIES, "receptacle": RECEPTACLES, "door": DOORS, "place": PLACES[:-1]}
_ALIASES = {"refrigerator": "fridge", "lego brick": "lego"} | {spot: spot.removesuffix("_handle") for spot in SPOTS}


def parse_task(record: Any) -> Task:
    """Validate a record, and put its names in canonical form."""
    version = as_number(record.get("version")) if isinstance(record, dict) else None
    if version is not None and (isinstance(version, bool) or version != FORMAT_VERSION):
        raise InputError(f"this rollhouse reads tasks of version {FORMAT_VERSION}, not {_shown(version)}")
    given = _fields(record, "a task", _REQUIRED, _OPTIONAL)
    objects = _objects(given["objects"])
    return Task(
        id=_label(str(given["id"]) if type(given["id"]) is int else given["id"], "id"),
        split=_label(given.get("split", DEFAULT_SPLIT), "split"),
        instruction=_instruction(given["instruction"]),
        objects=objects,
        goal=_goal(given["goal"], "goal"),
        open=tuple(dict.fromkeys(_name(door, "door") for door in _list(given.get("open", []), "open"))),
        family=_label(given["family"], "family") if "family" in given else None,
        told=_told(given.get("told", []), objects),
        condition=_goal(given["condition"], "condition") if "condition" in given else None,
        apartment=_whole(given["apartment"], "apartment", 0) if "apartment" in given else None,
        meta=given.get("meta"),
    )


def _objects(value: Any) -> tuple[Placement, ...]:
    if len(_list(value, "objects")) > MAX_OBJECTS:
        raise InputError(f"the scene has {len(value)} objects, and the limit is {MAX_OBJECTS}")
    objects = tuple(_placement(entry, "objects") for entry in value)
    for receptacle, count in Counter(receptacle for _, receptacle in objects).items():
        if count > SLOTS:
            raise InputError(f"{count} objects are on the {receptacle}, and the limit is {SLOTS}")
    return objects


def _placement(entry: Any, field: str) -> Placement:
    given = _fields(entry, f'an entry of "{field}"', ("category", "at"))
    return _name(given["category"], "category"), _name(given["at"], "receptacle")


def _told(value: Any, objects: tuple[Placement, ...]) -> tuple[Placement, ...]:
    told: Counter[Placement] = Counter()
    for entry in _list(value, "told"):
        if isinstance(entry, str):
            category = _name(entry, "category")
            told |= Counter(placement for placement in objects if placement[0] == category)
        else:
            told[_placement(entry, "told")] += 1
    for category, receptacle in told - Counter(objects):
        raise InputError(f'"told" has more of {category} on the {receptacle} than "objects" has')
    return tuple(told.elements())


def _goal(value: Any, field: str) -> Goal:
    goal = _formula(value, field, 1)
    if (size := sum(1 for _ in facts(goal))) > MAX_GOAL_FACTS:
        raise InputError(f"the {field} has {size} facts, and the limit is {MAX_GOAL_FACTS}")
    return goal


def _formula(value: Any, field: str, depth: int) -> Goal:
    if depth > MAX_GOAL_DEPTH:
        raise InputError(f"the {field} is nested deeper than the limit of {MAX_GOAL_DEPTH} levels")
    if not isinstance(value, dict) or len(value) != 1:
        raise InputError(
            f"each part of the {field} must be an object with one key, out of {', '.join(_OPERATORS)}; "
            f"this one is {_shown(value)}"
        )
    ((operator, operand),) = value.items()
    match operator:
        case "all" | "any":
            if not _list(operand, operator):
                raise InputError(f'"{operator}" must not be empty')
            return {operator: [_formula(part, field, depth + 1) for part in operand]}
        case "not":
            return {"not": _formula(operand, field, depth + 1)}
        case "on":
            given = _fields(operand, '"on"', ("object", "at"), ("count",))
            names = {"object": _name(given["object"], "category"), "at": _name(given["at"], "receptacle")}
            return {"on": names | {"count": _count(given.get("count", 1))}}
        case "holding" if operand is None:
            return {"holding": None}
        case "holding" | "near":
            return {operator: _name(operand, "category")}
        case "robot_at":
            return {"robot_at": _name(operand, "place")}
        case "open":
            return {"open": _name(operand, "door")}
    raise unknown_name(f"{field} key", operator[:MAX_NAME_LENGTH], _OPERATORS)


def _count(value: Any) -> int | str:
    if isinstance(value, str) and squash(value) == "all":
        return "all"
    return _whole(value, "count", 1, ', or "all" (for none, use "not")')


def _instruction(value: Any) -> str:
    value = plain_text(value) if isinstance(value, str) else value
    if not isinstance(value, str) or not value.strip():
        raise InputError(f'"instruction" must be some text, not {_shown(value)}')
    if "\0" in value:
        raise InputError("the instruction has a NUL character")
    if (size := len(value.encode())) > INSTRUCTION_BYTES:
        raise InputError(f"the instruction takes {size} bytes of UTF-8, and the limit is {INSTRUCTION_BYTES}")
    return value


def _label(value: Any, field: str) -> str:
    if not isinstance(value, str) or not 0 < len(value.strip()) <= MAX_NAME_LENGTH:
        raise InputError(f'"{field}" must be text of 1 to {MAX_NAME_LENGTH} characters, not {_shown(value)}')
    return value.strip()


def _whole(value: Any, field: str, least: int, or_else: str = "") -> int:
    value = as_number(value)
    if type(value) not in (int, float) or not least <= value < 2**63 or value != int(value):
        raise InputError(f'"{field}" must be a whole number from {least}{or_else}, not {_shown(value)}')
    return int(value)


def _name(value: Any, kind: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"a {kind} must be a name, such as {_shown(_NAMES[kind][1])}, not {_shown(value)}")
    if value in _NAMES[kind]:
        return value
    if name := _spellings(kind).get(squash(value)):
        return name
    raise unknown_name(kind, value[:MAX_NAME_LENGTH], _NAMES[kind])


@cache
def _spellings(kind: str) -> dict[str, str]:
    aliases = {squash(alias): name for alias, name in _ALIASES.items() if name in _NAMES[kind]}
    return aliases | {squash(name): name for name in _NAMES[kind]}


def _list(value: Any, field: str) -> list[Any]:
    if not isinstance(value, list):
        raise InputError(f'"{field}" must be a list, not {_shown(value)}')
    return value


def _fields(value: Any, what: str, required: Sequence[str], optional: Iterable[str] = ()) -> dict[str, Any]:
    """The fields of a JSON object. A null counts as absent."""
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a JSON object with {', '.join(required)}, not {_shown(value)}")
    known = (*required, *optional)
    for key in value:
        if key not in known:
            own = '. Fields of your own go under "meta"' if "meta" in known else ""
            raise InputError(f"in {what}: {unknown_name('field', key[:MAX_NAME_LENGTH], known)}{own}")
    given = {key: entry for key, entry in value.items() if entry is not None}
    for key in required:
        if key not in given:
            raise InputError(f'{what} needs "{key}"')
    return given


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."

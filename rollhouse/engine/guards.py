"""The attributes that a recorded function read. A recording holds only while they keep their values."""

import random
import sys
from collections import deque
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from dataclasses import is_dataclass
from operator import is_
from types import FrameType
from typing import Any

import numpy as np
import torch

_PLAIN = (bool, int, float, str, type(None))
_WATCHED = (*_PLAIN, torch.Tensor)
_MUTABLE = (list, dict, set, deque, np.ndarray, np.random.Generator, np.random.RandomState, random.Random)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "triton", "numba", "numpy", "sympy"}
_OWN = {f"rollhouse.engine.{name}" for name in ("capture", "guards", "tape")}


class Guards:
    """Watches each attribute that a called method names on its object, or on that object's settings."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}  # each table, with a name for messages
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        # What changes without being rebound. Looking costs too much for every replay, so it is for checking alone.
        self._mutable: dict[str, Any] = {"Python's random generator": random, "NumPy's global generator": np.random}
        self._contents: dict[str, Any] = {}

    @contextmanager
    def collecting(self, on: bool = True) -> Iterator[None]:
        earlier = sys.gettrace()
        sys.settrace(self._called if on else None)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def remember(self) -> None:
        """Take the present values as those that the recording holds."""
        self._tables = [table for table, _ in self._found.values()]
        self._names = [name for _, name in self._found]
        self._values = list(map(dict.get, self._tables, self._names))
        self._contents = {label: _contents(value) for label, value in self._mutable.items()}

    def mutated(self) -> str | None:
        """The name of a container that has grown, an array that was written, or a generator that has drawn."""
        return next((label for label, old in self._contents.items() if _contents(self._mutable[label]) != old), None)

    def changed(self) -> str | None:
        """The name of an attribute that has another value now."""
        if all(map(is_, map(dict.get, self._tables, self._names), self._values)):
            return None
        for ((_, name), (table, label)), old in zip(self._found.items(), self._values, strict=False):
            new = table.get(name)
            if new is not old and not (isinstance(new, _PLAIN) and isinstance(old, _PLAIN) and new == old):
                return label
        return None

    def _called(self, frame: FrameType, event: str, _: Any) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_varnames[:1] != ("self",) or module in _OWN or module.partition(".")[0] in _LIBRARIES:
            return
        if not type(owner := frame.f_locals.get("self")).__dictoffset__ or isinstance(owner, type):
            return
        named = [vars(owner).get(name) for name in code.co_names]
        for holder in (owner, *(value for value in named if is_dataclass(type(value)) and type(value).__dictoffset__)):
            for name in code.co_names:
                self._watch(holder, name)

    def _watch(self, holder: Any, name: str) -> None:
        # A default on the class counts too, since the object may shadow it later.
        value, label = vars(holder).get(name, getattr(type(holder), name, self)), f"{type(holder).__name__}.{name}"
        table = value if type(value) is dict and all(isinstance(v, _WATCHED) for v in value.values()) else {}
        if name in vars(holder) or isinstance(value, _WATCHED):
            self._found[id(vars(holder)), name] = vars(holder), label
        if isinstance(value, _MUTABLE):
            self._mutable[label] = value
        self._found |= {(id(table), key): (table, f"{label}[{key!r}]") for key in table}


def _contents(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, Sized):
        return len(value)
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    return (
        value.getstate() if hasattr(value, "getstate") else [_contents(np.asarray(part)) for part in value.get_state()]
    )

"""The attributes that a recorded function read. A recording holds only while they keep their values."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from operator import is_
from types import FrameType
from typing import Any

import torch

_PLAIN = (bool, int, float, str, type(None))
_WATCHED = (*_PLAIN, torch.Tensor)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "triton", "numba", "numpy", "sympy"}
_OWN = {f"rollhouse.engine.{name}" for name in ("capture", "guards", "tape")}


class Guards:
    """Watches each number, text and tensor that a called method names on its object, or on that object's settings."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}  # each table, with a name for messages
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []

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
        if table or isinstance(value, _WATCHED):
            self._found[id(vars(holder)), name] = vars(holder), label
        self._found |= {(id(table), key): (table, f"{label}[{key!r}]") for key in table}

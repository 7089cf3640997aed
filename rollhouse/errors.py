"""Errors that name a cause the user can act on. The CLI prints them without a traceback."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral
from typing import Any


class RollhouseError(Exception):
    """The base of every error that rollhouse raises on purpose."""


class InputError(RollhouseError, ValueError):
    """A bad argument, config, file or name. The CLI exits with 2."""


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed."""


class UntrustedError(InputError):
    """A file that the user did not make names code or a server, and `trust` was not given."""


class EnvError(RollhouseError, RuntimeError):
    """An env raised, hung, died or broke the step contract. The CLI exits with 1."""


class TrainingError(RollhouseError, RuntimeError):
    """Training cannot go on, as after a non-finite loss or on a full disk. The CLI exits with 1."""


class CaptureError(RollhouseError, RuntimeError):
    """A rehearsal found code that a CUDA graph would refuse or freeze. The CLI exits with 1."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name outside `known`, with the nearest match or else the choices."""
    choices = list(known)
    nearest = get_close_matches(str(name), choices, n=1)
    if nearest:
        return InputError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    return InputError(f"unknown {kind} {name!r}" + (f"; choose from {', '.join(choices)}" if choices else ""))


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """`value` as an int, or the error that names the argument and its range. A bool is no number."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= (most or math.inf):
        raise InputError(f"{name} must be a whole number from {least}{f' to {most}' if most else ''}, not {value!r}")
    return int(value)

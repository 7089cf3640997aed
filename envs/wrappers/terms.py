"""The text after a wrapper's name, as its arguments."""

import inspect
import math
import os
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal, TypeVar, get_args, get_origin

from rollhouse.errors import InputError, unknown_name

Number = TypeVar("Number", int, float)


def split_terms(argument: str) -> tuple[str, dict[str, str]]:
    """`DIR[,TERM=VALUE...]` as the folder and its terms. The folder may hold commas, and a later term wins."""
    folder, *options = re.split(r",(?=\w+=)", argument)
    return folder, dict(option.split("=", 1) for option in options)


def typed_arguments(name: str, wrapper: Callable[..., Any], argument: str) -> dict[str, Any]:
    """`[FIRST][,TERM=VALUE...]` as keywords of the types that `wrapper` declares after its env."""
    declared = dict(list(inspect.signature(wrapper).parameters.items())[1:])
    first, terms = split_terms(
        "," + argument if re.match(r"\w+=", argument) and not os.path.exists(argument.partition(",")[0]) else argument
    )
    terms = ({next(iter(declared)): first} if first else {}) | terms
    for term in terms.keys() - declared.keys():
        raise unknown_name(f"term of {name}:", term, declared)
    return {term: _typed(f"{name}'s {term}", text, declared[term].annotation) for term, text in terms.items()}


def _typed(name: str, text: str, hint: Any) -> Any:
    choices = {"0": False, "1": True} if hint is bool else {}
    choices |= {option: option for option in get_args(hint)} if get_origin(hint) is Literal else {}
    if choices and text not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {text!r}")
    if choices or not {hint, *get_args(hint)} & {int, float}:
        return choices.get(text, text)
    try:
        return int(text) if hint is int else float(Fraction(text) if "/" in text else text)
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"{name} must be a {'whole ' * (hint is int)}number, not {text!r}") from None


def within(name: str, value: Number, low: float, high: float = math.inf) -> Number:
    if not low <= value <= high:
        raise InputError(f"{name} must be from {low:g} to {high:g}, not {value}")
    return value

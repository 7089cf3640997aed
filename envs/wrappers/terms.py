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
Init = TypeVar("Init", bound=Callable[..., None])


def with_terms_of(receiver: type) -> Callable[[Init], Init]:
    """For an `__init__` that hands its `**terms` to `receiver`: its signature gains that class's optional arguments."""

    def declare(init: Init) -> Init:
        *own, _terms = inspect.signature(init).parameters.values()
        passed = [
            term.replace(kind=term.KEYWORD_ONLY)
            for term in inspect.signature(receiver).parameters.values()
            if term.default is not term.empty and term.name not in {parameter.name for parameter in own}
        ]
        vars(init)["__signature__"] = inspect.Signature(own + passed)
        return init

    return declare


def typed_arguments(name: str, wrapper: Callable[..., Any], argument: str) -> dict[str, Any]:
    """`[FIRST][,TERM=VALUE...]` as keywords of the types that `wrapper` declares after its env.

    FIRST may be a folder that holds commas, and a later term wins.
    """
    declared = dict(list(inspect.signature(wrapper).parameters.items())[1:])
    no_first = re.match(r"\w+=", argument) and not os.path.exists(argument.partition(",")[0])
    first, *written = re.split(r",\s*(?=\w+=)", "," + argument if no_first else argument)
    terms = dict(term.split("=", 1) for term in written)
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
    """`value`, which must lie from `low` to `high`."""
    if not low <= value <= high:
        raise InputError(f"{name} must be from {low:g} to {high:g}, not {value}")
    return value

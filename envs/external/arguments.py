"""Checks a user's env arguments against the signature that will receive them."""

import inspect
import typing
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Union

from rollhouse.errors import InputError, unknown_name

_SET_BY_MAKE = ("self", "num_envs", "device", "seed")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}


def parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The named parameters of `factory`, with those of the base classes that its `**kwargs` may reach."""
    found: dict[str, inspect.Parameter] = {}
    for signature in _signatures(factory):
        for name, parameter in signature.parameters.items():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and name != "self":
                found.setdefault(name, parameter)
        if not _is_open(signature):
            break
    return found


def unknown_argument(env: str, name: str, known: Mapping[str, Any]) -> InputError:
    """The error for a keyword that the env doesn't take, with the nearest that it does."""
    return unknown_name(f"{env} argument", name, [choice for choice in known if choice not in _SET_BY_MAKE])


def check_kwargs(env: str, factory: Callable[..., Any], kwargs: Mapping[str, Any], exact: bool = False) -> None:
    """Refuse an unknown name, or a value of the wrong plain type.

    Outside envs are often annotated loosely, so unless `exact`, None and any number pass for a number.
    """
    known, signatures = parameters(factory), _signatures(factory)
    for name, value in kwargs.items():
        if name in known:
            _check_type(env, known[name], value, exact)
        elif signatures and not (all if exact else any)(map(_is_open, signatures if exact else signatures[:1])):
            raise unknown_argument(env, name, known)
    for name, parameter in signatures[0].parameters.items() if signatures else ():
        if name in known and parameter.default is parameter.empty and name not in (*kwargs, *_SET_BY_MAKE):
            raise InputError(f"{env} needs the argument {name!r}")


def _signatures(factory: Callable[..., Any]) -> list[inspect.Signature]:
    functions = [factory]
    if isinstance(factory, type):
        functions = [vars(base)["__init__"] for base in factory.__mro__[:-1] if "__init__" in vars(base)]
        functions = [function for function in functions if inspect.isfunction(function)] or [factory]
    signatures = []
    for function in functions:
        for evaluate in (True, False):
            try:
                signatures.append(inspect.signature(function, eval_str=evaluate))
                break
            except (AttributeError, NameError, SyntaxError, TypeError, ValueError):
                continue  # annotations that only a type checker can read, or a built-in with no signature
    return signatures


def _is_open(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def _check_type(env: str, parameter: inspect.Parameter, value: Any, exact: bool) -> None:
    expected = parameter.annotation
    if expected is parameter.empty and isinstance(parameter.default, Real) and isinstance(value, str):
        expected = type(parameter.default)
    options = typing.get_args(expected) if typing.get_origin(expected) in (Union, UnionType) else (expected,)
    if not any(_fits(value, option, exact) for option in options):
        wanted = [
            ", ".join(map(repr, typing.get_args(option))) if typing.get_origin(option) is Literal else _WORDS[option]
            for option in options
        ]
        raise InputError(f"the {env} argument {parameter.name!r} must be {' or '.join(wanted)}, not {value!r}")


def _fits(value: Any, expected: Any, exact: bool) -> bool:
    if value is None and not exact:
        return True
    if typing.get_origin(expected) is Literal:
        return value in typing.get_args(expected)
    if expected in (bool, int, float) and not exact:
        return not isinstance(value, str)
    if expected in (int, float):
        return isinstance(value, Integral if expected is int else Real) and not isinstance(value, bool)
    if expected is str and not exact:
        return not isinstance(value, Real)
    return isinstance(value, expected) if expected in (bool, str, NoneType) else True

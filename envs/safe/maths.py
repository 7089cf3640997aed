"""Operations that mean the same on tensors and, inside a kernel, on floats. With them each formula is written once.

Triton compiles formulas too, and rounds a number to float32 when it is given a name: keep constants in expressions.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from numba import extending

Real = Any  # a tensor, or a float inside a kernel
Pair = tuple[Real, Real]
Reals = tuple[Real, ...]
Function = TypeVar("Function", bound=Callable[..., Any])


def formula(function: Function) -> Function:
    """Let kernels call `function`, which stays plain Python for tensors."""
    extending.register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function)
    return function


def _on_floats(scalar: Callable[..., Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        extending.overload(function, strict=False)(lambda *_: scalar)
        return function

    return register


@_on_floats(lambda angle: (math.cos(angle), math.sin(angle)))
def cos_sin(angle: Real) -> Pair:
    """The cosine and the sine."""
    return angle.cos(), angle.sin()


@_on_floats(lambda value: math.sqrt(value))
def sqrt(value: Real) -> Real:
    """The square root."""
    return value.sqrt()


@_on_floats(lambda condition, chosen, otherwise: chosen if condition else otherwise)
def where(condition: Real, chosen: Real, otherwise: Real) -> Real:
    """`torch.where`."""
    return torch.where(condition, chosen, otherwise)


@_on_floats(lambda value, limit: min(max(value, -limit), limit))
def clip(value: Real, limit: Real) -> Real:
    """`value` clamped to ±`limit`."""
    return value.clamp(-limit, limit)


@_on_floats(lambda value: max(value, 0.0))
def relu(value: Real) -> Real:
    """The larger of `value` and 0."""
    return value.clamp(min=0.0)


@formula
def length(x: Real, y: Real) -> Real:
    """The Euclidean norm."""
    return sqrt(x * x + y * y)


@formula
def rotate(x: Real, y: Real, cos: Real, sin: Real) -> Pair:
    """A vector rotated anticlockwise. Negate `sin` to go from the world's frame to a body's."""
    return cos * x - sin * y, sin * x + cos * y

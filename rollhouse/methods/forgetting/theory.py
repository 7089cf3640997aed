"""Forgetting in linear regression (Goldfarb et al., 2024): its expectation, and the learner that it describes."""

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from math import prod
from numbers import Integral
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rollhouse.errors import InputError
from rollhouse.methods.forgetting.wrappers import Design

# The factors of q, q² and q³, where q = p − d. Each is a quartic in m whose coefficients are polynomials in p, with
# the highest powers first.
_COEFFICIENTS = (
    (
        (1, 1, 2, 0),
        (-6, -16, 34, 52, -48),
        (11, 42, -84, -255, 158, 240),
        (-8, -39, 60, 335, -116, -548, -192),
        (-2, 10, 82, -62, -468, 240, 576),
    ),
    (
        (-5, -6, 0),
        (22, 50, -72, -72),
        (-30, -90, 95, 198, 72),
        (12, 36, 30, 80, -216, -288),
        (4, -38, -126, 60, 144, 0),
    ),
    ((5, 6), (-18, -34, 12), (20, 46, 39, 42), (-6, -10, -96, -154, -60), (-2, 30, 32, 144, 144)),
)
_NUMBERS_AT_ONCE = 4_000_000


def expected_forgetting(size: int, rank: int, changed: int) -> Fraction:
    """The mean forgetting of the worst data of `rank` in `size` dimensions, when `changed` of those are rotated."""
    if not all(isinstance(n, Integral) for n in (size, rank, changed)) or not (0 < rank <= size >= changed >= 0):
        raise InputError(
            f"size, rank and changed must be whole numbers with 1 ≤ rank ≤ size and 0 ≤ changed ≤ size, "
            f"not {size}, {rank} and {changed}"
        )
    p, d, m = int(size), int(rank), int(changed)  # NumPy's integers would overflow
    if m == 0 or d == p:
        return Fraction(2 * m, p)
    if m == 1:
        # Half the time Q reflects one direction, whose share s of the data's span is Beta(d/2, (p − d)/2).
        s2, s3, s4 = (prod(Fraction(d + 2 * i, p + 2 * i) for i in range(power)) for power in (2, 3, 4))
        return Fraction(2, d) * (s2 - 4 * s3 + 4 * s4)
    if p < 4:
        raise InputError(f"the formula needs a size of at least 4, not {p}")
    factors = [_polynomial([_polynomial(in_p, p) for in_p in in_m], m) for in_m in _COEFFICIENTS]
    numerator = sum(factor * (p - d) ** power for power, factor in enumerate(factors, 1))
    return Fraction(2 * m, p) + Fraction(numerator, prod(p + shift for shift in (-3, -2, -1, 0, 1, 2, 4, 6)))


def limiting_forgetting(dissimilarity: float, overparameterization: float) -> float:
    """`expected_forgetting` for a large size, from `changed / size` and `1 − rank / size`."""
    if not (0 <= dissimilarity <= 1 and 0 <= overparameterization <= 1):
        raise InputError(f"both shares must be from 0 to 1, not {dissimilarity} and {overparameterization}")
    factors = [_polynomial(cubic, dissimilarity) for cubic in ((5, -18, 20, -6), (-5, 22, -30, 12), (1, -6, 11, -8))]
    return dissimilarity * _polynomial([*factors, 2], overparameterization)


def _polynomial(coefficients: Sequence[Any], x: float) -> Any:
    return reduce(lambda value, coefficient: value * x + coefficient, coefficients)


def least_squares_losses(observations: ArrayLike, targets: ArrayLike, draws: int = 200, **terms: Any) -> Tensor:
    """`[draws, tasks, tasks]`: after a linear learner has converged on each task in turn, its loss on every task.

    `observations` are `[samples, d]` and `targets` are `[samples]`. `terms` are those of the task-sequence wrapper,
    whose own tasks are draw 0. The loss is the squared error above the least possible, over |X|₂² |w₁|², so that
    `[:, 1, 0]` is the forgetting that the formula describes.
    """
    design, (data, wanted) = Design(**terms), _checked(observations, targets)
    if draws < 1:
        raise InputError(f"draws must be at least 1, not {draws}")
    inverse = torch.linalg.pinv(data)
    best, span, gram = inverse @ wanted, inverse @ data, data.T @ data
    unit = torch.linalg.matrix_norm(gram, 2) * best.square().sum()
    if not unit > 0:
        raise InputError("no linear function of the observations explains any of the targets")
    size = design.dimensions(len(best))[0]
    chunk, losses = max(1, _NUMBERS_AT_ONCE // size**2), []
    for first in range(0, draws, chunk):
        maps = design.maps(len(best), range(first, min(first + chunk, draws)))
        errors = (maps.unsqueeze(1) @ least_squares_weights(maps, best, span)[:, :, None, :, None])[..., 0] - best
        losses.append(((errors @ gram) * errors).sum(-1).clamp(min=0) / unit)
    return torch.cat(losses)


def least_squares_weights(maps: Tensor, best: Tensor, span: Tensor) -> Tensor:
    """`[draws, tasks, p]`: where gradient descent from zero stands after each task.

    `best` is X⁺y and `span` is X⁺X. A map M has orthonormal rows, so (XM)⁺(y − XMw) is Mᵀ(best − span M w).
    """
    weights, found = maps.new_zeros(len(maps), maps.shape[-1], 1), []
    for shown in maps.unbind(1):
        weights = weights + shown.mT @ (best[:, None] - span @ shown @ weights)
        found.append(weights[..., 0])
    return torch.stack(found, 1)


def _checked(observations: Any, targets: Any) -> tuple[Tensor, Tensor]:
    try:
        data, wanted = (torch.as_tensor(values, dtype=torch.float64).cpu() for values in (observations, targets))
    except (TypeError, ValueError) as error:
        raise InputError(f"the observations and targets must be arrays of numbers: {error}") from None
    if data.dim() != 2 or not data.numel() or wanted.shape != data.shape[:1]:
        shapes = f"{tuple(data.shape)} and {tuple(wanted.shape)}"
        raise InputError(f"the observations must be [samples, d] and the targets [samples], not {shapes}")
    if not (data.isfinite().all() and wanted.isfinite().all()):
        raise InputError("the observations or targets hold a number that is not finite")
    return data, wanted

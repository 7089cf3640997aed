from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag
from scipy.stats import ortho_group

from rollhouse.agents.continual import expected_forgetting, least_squares_losses, limiting_forgetting
from rollhouse.errors import InputError
from rollhouse.methods.forgetting.theory import least_squares_weights
from rollhouse.methods.forgetting.wrappers import Design

EXACT = {
    (6, 3, 2): Fraction(9, 56),
    (10, 2, 5): Fraction(1567, 20790),
    (10, 9, 5): Fraction(2479, 3024),
    (20, 1, 10): Fraction(1, 22),
    (10, 10, 4): Fraction(4, 5),
}


def simulated(size, rank, changed, draws, data=None):
    data = np.eye(rank) if data is None else data
    return least_squares_losses(data, data[:, 0], draws, size=size, dissimilarity=changed / size)[:, 1, 0]


def standard_errors_off(values, expected):
    return abs(values.mean() - float(expected)) / (values.std() / len(values) ** 0.5)


@pytest.mark.parametrize(("sizes", "value"), EXACT.items())
def test_the_formula_gives_the_worked_values(sizes, value):
    assert expected_forgetting(*sizes) == expected_forgetting(*map(np.int32, sizes)) == value


@pytest.mark.parametrize("sizes", [*EXACT, (7, 3, 1), (3, 1, 1), (4, 1, 4)])
def test_monte_carlo_matches_the_formula(sizes):
    assert standard_errors_off(simulated(*sizes, 20_000), expected_forgetting(*sizes)) < 4


def test_the_definition_with_scipys_rotations_matches_the_formula():
    size, rank, changed, draws = 6, 3, 2, 4000
    bases, turns = (ortho_group.rvs(n, draws, random_state=n) for n in (size, changed))
    rotations = bases @ np.stack([block_diag(turn, np.eye(size - changed)) for turn in turns]) @ bases.mT
    data, first = np.eye(size)[:rank], np.eye(size)[:, :1]
    second = first + np.linalg.pinv(data @ rotations) @ (data @ first - data @ rotations @ first)
    forgetting = np.square(data @ (second - first)).sum((1, 2))
    assert standard_errors_off(forgetting, EXACT[size, rank, changed]) < 4


def test_forgetting_peaks_halfway_only_with_many_spare_dimensions():
    wide, full = ([expected_forgetting(100, rank, m) for m in (0, 25, 50, 75, 100)] for rank in (1, 95))
    assert list(map(float, wide)) == pytest.approx([0, 0.034, 0.058, 0.034, 0.010], abs=5e-4)
    assert list(map(float, full)) == pytest.approx([0, 0.434, 0.906, 1.398, 1.898], abs=5e-4)


@pytest.mark.parametrize(("changed", "rank"), [(3, 2), (5, 9), (9, 5)])
def test_the_formula_tends_to_its_limit(changed, rank):
    exact = expected_forgetting(10**7, rank * 10**6, changed * 10**6)
    assert limiting_forgetting(changed / 10, 1 - rank / 10) == pytest.approx(float(exact), rel=1e-5)
    assert limiting_forgetting(0.5, 1) == 1 / 16


def test_data_that_is_not_white_forgets_less():
    assert simulated(10, 2, 5, 4000, np.diag([1, 0.1])).mean() < 0.9 * EXACT[10, 2, 5]


def test_the_learner_is_gradient_descent_run_to_convergence():
    data = torch.tensor([[1.0, 0.5, 0], [0.2, -1, 0.3]], dtype=torch.float64)  # of rank 2 in 3 columns
    wanted, maps = data.new_tensor([1, -2]), Design(tasks=3, size=6).maps(3)
    inverse, weights = torch.linalg.pinv(data), data.new_zeros(6)
    for shown, found in zip(
        data @ maps[0], least_squares_weights(maps, inverse @ wanted, inverse @ data)[0], strict=True
    ):
        for _ in range(100):
            weights -= 0.5 * shown.T @ (shown @ weights - wanted)
        torch.testing.assert_close(found, weights)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: expected_forgetting(4, 5, 2), "rank ≤ size"),
        (lambda: expected_forgetting(10, 2, 0.5), "whole numbers"),
        (lambda: expected_forgetting(3, 1, 2), "at least 4"),
        (lambda: limiting_forgetting(2, 0), "from 0 to 1"),
        (lambda: least_squares_losses([[1, 2]], [1, 2]), r"\(1, 2\) and \(2,\)"),
        (lambda: least_squares_losses([[1, float("nan")]], [1]), "not finite"),
        (lambda: least_squares_losses([["a"]], [1]), "arrays of numbers"),
        (lambda: least_squares_losses([[1, 2]], [0]), "no linear function"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call()

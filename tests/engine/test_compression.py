import pytest
import torch

from rollhouse.engine.compression import ErrorFeedback, estimate_smoothness, step_size
from rollhouse.engine.sparse import SparseFormat
from rollhouse.errors import InputError

DIRECTIONS = torch.tensor([[-3, 2, 2], [2, -3, 2], [2, 2, -3]], dtype=torch.float64)


def gradients(point):
    """Of (a·x)² + |x|²/4 for each direction a: the example on which Top-1 alone diverges."""
    return 2 * (DIRECTIONS @ point).unsqueeze(1) * DIRECTIONS + point / 2


def descend(merge, rate, rounds):
    point = torch.ones(3, dtype=torch.float64)
    for _ in range(rounds):
        point = point - rate * merge(gradients(point))
    return point


def test_the_step_rules():
    smoothness = [1, 1, 1, 100]
    assert 1 / step_size(smoothness, 0.75, overall=2) == pytest.approx(2 + 25.75)
    assert 1 / step_size(smoothness, 0.75, overall=2, classical=True) == pytest.approx(2 + 50.0075)
    assert 1 / step_size(smoothness, 1.0, participation=0.75) == pytest.approx(2 * 25.75)


def test_top_1_diverges_without_feedback_and_converges_with_it():
    def plain(each):
        positions, values = (wire := SparseFormat(3, 1, each.dtype)).unpack(wire.pack(each))
        return torch.zeros_like(each).scatter(1, positions, values).mean(0)

    assert descend(plain, 0.005, 10).tolist() == pytest.approx([(1 + 11 * 0.005 / 6) ** 10] * 3)
    assert descend(ErrorFeedback(3, 1 / 3, clients=3), 0.005, 5000).norm() < 1e-10


def test_sending_everything_is_gradient_descent():
    expected = descend(lambda each: each.mean(0), 0.01, 20)
    torch.testing.assert_close(descend(ErrorFeedback(3, 1.0, clients=3), 0.01, 20), expected, rtol=0, atol=1e-14)


def test_under_top_k_the_weights_change_no_iterate():
    each = torch.randn(30, 3, 20, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    plain, weighted = ErrorFeedback(20, 0.1, clients=3), ErrorFeedback(20, 0.1, clients=3, smoothness=[1, 2, 100])
    for round_ in each:
        torch.testing.assert_close(weighted(round_), plain(round_), rtol=0, atol=1e-12)
    assert not torch.allclose(weighted.state_dict()["estimates"], plain.state_dict()["estimates"])


def test_an_absent_client_sends_nothing_and_stays_in_the_sum():
    feedback = ErrorFeedback(2, 1.0, clients=2, participation=[1.0, 1e-9])
    feedback(torch.tensor([[2.0, 0.0], [0.0, 4.0]]))
    assert feedback(torch.tensor([[6.0, 0.0], [9.0, 9.0]])).tolist() == [3, 2]
    assert feedback.bytes_sent == 3 * 2 * 4


def test_it_converges_with_noise_and_half_the_clients():
    generator = torch.Generator().manual_seed(0)
    feedback = ErrorFeedback(3, 1 / 3, clients=3, participation=0.5, momentum=0.5)
    point = descend(lambda each: feedback(each + torch.randn(3, 3, generator=generator) / 10), 0.005, 1000)
    assert point.norm() < 0.05
    assert feedback.bytes_sent == pytest.approx(3 * 1000 * 0.5 * (8 + 1), rel=0.06)


@pytest.mark.parametrize(("size", "width"), [(256, 1), (257, 2), (65_536, 2), (65_537, 4)])
def test_positions_are_counted_and_survive_the_narrowest_type(size, width):
    feedback, last = ErrorFeedback(size, 1 / size), torch.zeros(1, size)
    feedback(last)
    last[0, -1] = 7
    assert feedback(last).equal(last[0])
    assert feedback.bytes_sent == 4 * size + 4 + width


def test_power_iteration_finds_the_curvature():
    found = estimate_smoothness(lambda x: (DIRECTIONS[0] @ x) ** 2 + x @ x / 4, torch.ones(3, dtype=torch.float64))
    assert found == pytest.approx(2 * 17 + 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": 0}, "above 0"),
        ({"smoothness": [1, 2]}, "each of the 3 clients"),
        ({"smoothness": [1, 0, 1]}, "above 0"),
        ({"participation": 1.5}, "at most 1"),
        ({"momentum": 1}, "below 1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        ErrorFeedback(10, **{"share": 0.5, "clients": 3} | options)

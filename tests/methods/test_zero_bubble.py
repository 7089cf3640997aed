import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from quick_runs import train

from rollhouse.errors import InputError
from rollhouse.methods.zero_bubble.optimizer import RollbackAdam
from rollhouse.methods.zero_bubble.planner import greedy, plan, refined
from rollhouse.methods.zero_bubble.schedules import HAND_MADE, Costs, forecast, hand_made

PUBLISHED = Costs(18.522, 18.086, 9.337, 0.601, held=0.366)


def forecasts(stages, microbatches, costs):
    return [forecast(hand_made(name, stages, microbatches), costs, name == "1f1b") for name in HAND_MADE]


def test_unit_times_give_the_known_costs_and_memory():
    assert [(own.cost, own.memory) for own in forecasts(4, 8, Costs())] == [(33, 4), (27, 4), (24, 7)]


def test_the_published_bubble_rates():
    assert [own.bubble for own in forecasts(8, 24, PUBLISHED)] == pytest.approx([0.2431, 0.1585, 0.1083], abs=1e-4)
    assert forecast(plan(8, 24, PUBLISHED, 8), PUBLISHED).bubble <= 0.1586
    assert forecast(plan(8, 24, PUBLISHED, 16), PUBLISHED).bubble <= 0.0434


TIMES = st.floats(0.1, 3)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(1, 6),
    st.integers(1, 12),
    st.builds(Costs, TIMES, TIMES, TIMES, st.floats(0, 1), st.floats(0, 1)),
    st.integers(1, 12),
    st.tuples(*[st.booleans()] * 3),
)
def test_a_greedy_order_runs_every_pass_within_its_memory(stages, count, costs, limit, switches):
    order = greedy(stages, count, costs, limit, *switches)
    assert all(sorted(word) == sorted("FBW" * count) for word in order)
    assert forecast(order, costs).memory <= limit + 1e-6
    warm_ups = [word.index("B") for word in order]
    assert warm_ups == sorted(warm_ups, reverse=True)  # post-validation needs that


def test_the_integer_program_improves_a_poor_order():
    poor = hand_made("1f1b", 2, 4)
    found = forecast(refined(poor, Costs(), 3), Costs())
    assert (found.cost, found.memory) == (12, 3) and forecast(poor, Costs()).cost > 12


def test_undoing_a_step_restores_the_weights_and_the_moments():
    weights = torch.nn.Parameter(torch.linspace(-1, 1, 5))
    optimizer = RollbackAdam([weights], 0.1, 1e-8)
    for slope in (1.0, -0.3):
        before = {name: own.clone() for name, own in optimizer.state_dict().items()} | {"weights": weights.data.clone()}
        weights.grad = slope * torch.arange(5.0)
        optimizer.step(0.1)
    optimizer.rollback(0.1)
    torch.testing.assert_close(optimizer.state_dict() | {"weights": weights.data}, before)


@pytest.mark.parametrize(
    ("changes", "cause"), [({}, "torchrun"), ({"optimizer": "soap"}, "adam"), ({"ema": True}, "ema")]
)
def test_a_pipeline_that_cannot_run_is_refused(changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        train("llarp", tmp_path / "run", **{"pipeline": "zb-h1", "optimizer": "adam", "ema": False} | changes)

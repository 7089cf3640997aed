import pytest
import torch

from rollhouse.nn.normalizer import Normalizer
from rollhouse.nn.returns import (
    RewardScaler,
    discounted_sums,
    generalized_advantages,
    lambda_returns,
    n_step_returns,
)


def draws(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("steps", [1, 2, 7, 64, 65])
@pytest.mark.parametrize("host", [True, False])
def test_discounted_sums_equal_the_recursion(steps, host, monkeypatch):
    monkeypatch.setattr("rollhouse.nn.returns.on_host", lambda _: host)
    values, discounts = draws(2, steps, 3)
    expected, following = [], 0
    for value, discount in zip(values.flip(0), discounts.flip(0), strict=True):
        expected.insert(0, following := value + discount * following)
    torch.testing.assert_close(discounted_sums(values, discounts), torch.stack(expected))


def test_advantages_by_hand():
    """Step 1 is cut short with 10 still to come, and step 2 terminates."""
    rewards, values = torch.tensor([1.0, 2, 3, 4]), torch.tensor([5.0, 6, 7, 8])
    cut, ended = torch.tensor([0.0, 10, 0, 0]), torch.tensor([False, True, True, False])
    advantages = generalized_advantages(rewards, values, torch.tensor(20.0), cut, ended, 0.5, 0.5)
    assert advantages.tolist() == [(1 + 3 - 5) + 0.25 * 1, 2 + 5 - 6, 3 - 7, 4 + 10 - 8]


def test_the_reward_scale_is_the_deviation_of_discounted_returns():
    scaler, rewards, ended = RewardScaler((3,), 0.9), draws(12, 3) * 50, draws(12, 3, 1)[..., 0] < 0.2
    trace, traces = torch.zeros(3), []
    for reward, end in zip(rewards, ended, strict=True):
        traces.append(0.9 * trace + reward)
        trace = traces[-1] * ~end
    scaler(rewards[:5], ended[:5])
    torch.testing.assert_close(scaler(rewards[5:], ended[5:]), rewards[5:] / torch.stack(traces).std(correction=0))


def test_the_normaliser_merges_batches_exactly_and_only_when_told():
    normalizer, values = Normalizer(2), draws(100, 2) + 1000
    for part in (values[:1], values[1:40], values[:0], values[40:]):
        normalizer.update(part)
    normalizer(values * 5)
    expected = (values - values.mean(0)) / values.std(0, correction=0)
    torch.testing.assert_close(normalizer(values), expected, atol=2e-3, rtol=0)


def test_lambda_returns():
    returns = lambda_returns(torch.tensor([0.0, 1, 0]), torch.tensor([2.0, 1, 4]), torch.full((3,), 0.997), 0.95)
    assert returns.tolist() == pytest.approx([4.6717, 4.8271, 3.988], abs=1e-4)


def test_n_step_returns_stop_at_the_first_end():
    terminated = torch.tensor([[0, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0]]).bool()
    truncated = torch.tensor([[0, 0, 1, 0], [0, 0, 0, 1], [0, 1, 0, 0]]).bool()
    summed, discount, last = n_step_returns(torch.full((3, 4), 8.0), terminated, truncated, 0.5)
    assert (summed.tolist(), discount.tolist(), last.tolist()) == ([14, 12, 8, 8], [0.125, 0, 0.5, 0], [2, 1, 0, 0])


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_rare_payouts_keep_their_ratio_in_any_unit(unit):
    def scaled(unit):
        rewards = torch.zeros(1000, 2)
        rewards[-1] = torch.tensor([70.0, 100.0]) * unit
        return RewardScaler((2,), 0.99)(rewards, rewards > 0)[-1]

    assert scaled(unit)[0] / scaled(unit)[1] == pytest.approx(0.7) and scaled(unit)[0] > 10
    torch.testing.assert_close(scaled(unit), scaled(1.0))


@pytest.mark.parametrize("reward", [0.0, 5.0])
def test_a_reward_that_never_varies_stays_small(reward):
    rewards = torch.full((8, 2), reward)
    assert RewardScaler((2,), 0.99)(rewards, torch.ones(8, 2, dtype=torch.bool)).abs().max() <= 10

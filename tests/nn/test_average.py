import math

import pytest
import torch
from torch import nn

from rollhouse.nn.average import WeightAverage


def following(size=1, dtype=torch.float64, **schedule):
    module = nn.ParameterList([torch.zeros(size, dtype=dtype)])
    return module[0].detach(), WeightAverage(module, **schedule)


def averages(iterates, **schedule):
    weights, average = following(**schedule)
    follow = average.updater(["0"])
    for value in iterates:
        weights.fill_(value)
        follow()
        yield average.mean["0"].item()


def test_the_schedule():
    found = list(averages(range(1, 7), burn_in=2, power=0.5, floor=0))
    assert found == pytest.approx([1, 2, 3, 3.707107, 4.453559, 5.226780], abs=1e-6)


def test_its_limits_are_the_plain_mean_and_the_iterate():
    iterates = [5.0, -1.0, 2.0, 8.0, 0.5]
    assert list(averages(iterates, burn_in=2, power=1, floor=0))[-1] == pytest.approx(3.5)
    assert list(averages(iterates, burn_in=0, power=1, floor=1)) == iterates


def test_it_damps_sgds_noise_and_keeps_off_the_cliff():
    weights, average = following(20_000, torch.float32, burn_in=0, power=1, floor=0.01)
    generator, follow = torch.Generator().manual_seed(0), average.updater(["0"], weights)
    for _ in range(700):
        weights -= 0.1 * (weights + torch.randn(len(weights), generator=generator))
        follow()
    for values, variance, falls in ((weights, 0.0526316, 0.275834), (average.mean["0"], 0.00458837, 0.000224)):
        assert values.var() == pytest.approx(variance, rel=0.04)
        assert (values.abs() > 0.25).float().mean() == pytest.approx(falls, abs=3 * math.sqrt(falls / len(values)))


def test_small_updates_survive_half_precision():
    found = list(averages([1.0] + [2.0] * 100, dtype=torch.bfloat16, burn_in=0, power=100, floor=1e-4))
    assert found[-1] == pytest.approx(2 - (1 - 1e-4) ** 100, rel=1e-5)


def test_applying_it_is_undone_after_an_error():
    weights, average = following(burn_in=0, power=1, floor=0)
    weights.fill_(3)
    with pytest.raises(KeyError), average.applied():
        assert weights == 0
        raise KeyError
    assert weights == 3

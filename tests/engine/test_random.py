import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import stats

from rollhouse.engine import random

KEYS = random.fold(torch.arange(20_000), 0)
DRAWS = {
    "fold": lambda key: random.fold(key, 3),
    "fold by tensor": lambda key: random.fold(key, key & 7),
    "bits": lambda key: random.bits(key, 3),
    "uniform": lambda key: random.uniform(key, 3),
    "signed_uniform": lambda key: random.signed_uniform(key, 3),
    "normal": lambda key: random.normal(key, 3),
    "integers": lambda key: random.integers(key, 3, 7),
    "permutation": lambda key: random.permutation(key, 5),
    "categorical": lambda key: random.categorical(key, torch.zeros(*key.shape, 4, device=key.device)),
}
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def test_it_is_splitmix64():
    state, wanted = 1234567, []
    for _ in range(4):
        state = value = (state + 0x9E3779B97F4A7C15) % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        wanted.append(value ^ value >> 31)
    assert [value % 2**64 for value in random.bits(torch.tensor(1234567), 4).tolist()] == wanted


@each_draw
def test_kernel_equals_the_torch_form(draw, monkeypatch):
    keys = torch.cat([KEYS[:95], torch.tensor([0, -1, 2**63 - 1, -(2**63), 1])]).view(10, 10).T
    on_the_host = draw(keys)
    monkeypatch.setattr(random, "on_host", lambda tensor: False)
    assert torch.equal(draw(keys), on_the_host)


@each_draw
def test_runs_on_meta_and_traces_whole(draw):
    wanted = draw(KEYS[:6])
    assert draw(KEYS[:6].to("meta")).shape == wanted.shape
    assert torch.equal(torch.compile(draw, fullgraph=True, backend="eager")(KEYS[:6]), wanted)


@each_draw
def test_a_key_draws_the_same_in_any_batch(draw):
    torch.testing.assert_close(draw(KEYS[:100])[41], draw(KEYS[41]))


@pytest.mark.gpu
@each_draw
def test_cuda_draws_what_the_cpu_draws(draw):
    torch.testing.assert_close(draw(KEYS.cuda()).cpu(), draw(KEYS), rtol=1e-4, atol=1e-4)


def test_uniform_and_normal_have_their_distributions():
    uniform = random.uniform(KEYS, 4)
    assert uniform.min() > 0 and uniform.max() < 1
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-3
    assert stats.kstest(random.normal(KEYS, 4).ravel(), "norm").pvalue > 1e-3


def test_neighbouring_seeds_columns_and_children_are_uncorrelated():
    own, child = random.uniform(KEYS, 2), random.uniform(random.fold(KEYS, 0), 1)
    columns = torch.cat([own, own.roll(1, 0), child], 1)
    assert np.abs(np.corrcoef(columns.T) - np.eye(5)).max() < 0.03


def test_integers_and_permutations_are_even():
    assert stats.chisquare(random.integers(KEYS, 2, 7).ravel().bincount(minlength=7)).pvalue > 1e-3
    orders, counts = random.permutation(KEYS, 4).unique(dim=0, return_counts=True)
    assert list(map(tuple, orders.tolist())) == list(itertools.permutations(range(4)))
    assert stats.chisquare(counts).pvalue > 1e-3


def test_categorical_follows_the_softmax_and_never_picks_a_masked_choice():
    chances = torch.tensor([0.125, 0.0, 0.625, 0.25])
    counts = random.categorical(KEYS, chances.log().expand(len(KEYS), 4)).bincount(minlength=4)
    assert counts[1] == 0
    assert stats.chisquare(counts[chances > 0].numpy(), chances[chances > 0].double().numpy() * len(KEYS)).pvalue > 1e-3


def test_derived_seeds_differ_by_seed_and_stream():
    streams = [(), ("eval",), ("eval", 0), ("eval", 1), ("eval0",)]
    seeds = [random.derive_seed(seed, *stream) for seed in range(50) for stream in streams]
    assert len(set(seeds)) == len(seeds) and all(0 <= seed < 2**62 for seed in seeds)
    assert random.derive_seed(np.int64(3), "eval") == random.derive_seed(3, "eval")


def test_every_draw_compiles_for_an_h100_and_uploads_nothing():
    from h100 import lowered

    def draws(key):
        return [draw(key) for draw in DRAWS.values()]

    assert lowered(draws, KEYS[:6]).kernels
    with (
        mock.patch("torch.as_tensor", side_effect=AssertionError),
        mock.patch("torch.tensor", side_effect=AssertionError),
    ):
        draws(KEYS[:6].to("meta"))

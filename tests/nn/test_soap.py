import copy

import pytest
import torch
from torch import nn

from rollhouse.engine.execution import Execution, executing
from rollhouse.nn.optim import FlatAdam
from rollhouse.nn.soap import LARGEST_SIDE, WARMUP_STEPS, FlatSoap


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def regression():
    """Inputs whose scales span a factor of 300, along directions that are not the axes."""
    inputs = (torch.randn(256, 12) * torch.logspace(0, -2.5, 12)) @ torch.linalg.qr(torch.randn(12, 12)).Q
    targets = torch.linalg.qr(inputs).Q @ torch.randn(12, 3)
    return lambda layer: (layer(inputs) - targets).square().mean() / targets.square().mean()


def fit(optimizer, layer, loss, steps):
    for _ in range(steps):
        optimizer.minimize(loss(layer), 0.3)
    return loss(layer).item()


def test_it_solves_a_badly_conditioned_regression_that_stalls_adam():
    loss, layer = regression(), nn.Linear(12, 3, bias=False)
    twin = copy.deepcopy(layer)
    soap, adam = fit(FlatSoap(layer, 0, eps=1e-8), layer, loss, 400), fit(FlatAdam(twin, 0, eps=1e-8), twin, loss, 400)
    assert soap < 0.02 and adam > 3 * soap


def test_a_device_leaves_small_matrices_to_the_host_and_steps_alike(monkeypatch):
    def weights(rehearse):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, 3))
        optimizer = FlatSoap(network, 0)
        for bases in optimizer._bases:  # of full rank, so that the eigenvectors are unique up to sign
            for statistics in bases.statistics.values():
                statistics.copy_(torch.randn(len(statistics), 40).cov())
        with executing(Execution(False, rehearse=rehearse)):
            fit(optimizer, network, regression(), 5)
        return optimizer.weights

    expected, sizes, eigh = weights(False), [], torch.linalg.eigh
    monkeypatch.setattr("rollhouse.nn.soap.LARGEST_HOST_SIDE", 5)
    monkeypatch.setattr(torch.linalg, "eigh", lambda stack: sizes.append(stack.shape[1]) or eigh(stack))
    torch.testing.assert_close(weights(True), expected, atol=1e-3, rtol=0)
    assert set(sizes) == {12}


def test_what_is_not_rotated_gets_adamw():
    ours = nn.Sequential(nn.Embedding(5, LARGEST_SIDE + 1), nn.Linear(LARGEST_SIDE + 1, 1))
    theirs, ids = copy.deepcopy(ours), torch.arange(5)
    soap = FlatSoap(ours, 0, weight_decay=0.5)
    reference = torch.optim.AdamW(theirs.parameters(), betas=FlatSoap.betas, eps=1e-5, weight_decay=0.5)
    for step in range(1, 6):
        soap.minimize(ours(ids).square().sum(), 0.01)
        reference.zero_grad()
        reference.param_groups[0]["lr"] = 0.01 * step / WARMUP_STEPS
        theirs(ids).square().sum().backward()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_its_state_continues_exactly():
    loss, layer = regression(), nn.Linear(12, 3)
    first, twin = FlatSoap(layer, 1.0), nn.Linear(12, 3)
    fit(first, layer, loss, 33)
    twin.load_state_dict(layer.state_dict())
    second = FlatSoap(twin, 1.0)
    second.load_state_dict(first.state_dict())
    assert fit(first, layer, loss, 30) == fit(second, twin, loss, 30)


def test_a_gradient_of_zero_changes_nothing_and_a_non_finite_one_shows():
    layer = nn.Linear(4, 4)
    before, soap = layer.weight.clone(), FlatSoap(layer, 1.0)
    for _ in range(3):
        soap.minimize(0 * layer.weight.sum(), 0.1)
    assert layer.weight.equal(before)
    assert not soap.minimize(torch.nan * layer.weight.sum(), 0.1).isfinite()

import copy

import pytest
import torch

from rollhouse.nn import optim
from rollhouse.nn.layers import MLP


@pytest.mark.parametrize(("limit", "decay"), [(0, 0), (5.0, 0.1)])
def test_the_kernels_step_as_torch_does(limit, decay, monkeypatch):
    def run():
        torch.manual_seed(0)
        network = MLP(3, [9], "tanh")
        optimizer, norms = optim.FlatAdam(network, limit, decay), []
        for turn in range(30):
            optimizer.gradient.normal_(std=turn % 3)
            norms.append(optimizer.step(0.01))
        return network.state_dict(), optimizer.state_dict(), norms

    by_kernels = run()
    monkeypatch.setattr(optim, "SMALL_NETWORK", 0)
    torch.testing.assert_close(by_kernels, run())


def test_a_copy_of_an_optimised_module_learns_too():
    network = MLP(3, [9], "tanh")
    first = optim.FlatAdam(network, 0)
    assert optim.FlatAdam(network, 0).weights is first.weights
    twin, before = copy.deepcopy(network), network[0].weight.clone()
    optim.FlatAdam(twin, 0).minimize(twin(torch.ones(3)).sum(), 0.1)
    assert not twin[0].weight.equal(before)
    assert network[0].weight.equal(before)

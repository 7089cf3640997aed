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

import numpy as np
import pytest
import torch
from torch import nn

from rollhouse.nn import backprop
from rollhouse.nn.layers import MLP
from rollhouse.nn.optim import FlatAdam


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize(("seen", "hidden", "given"), [(5, [19, 33, 8], 3), (12, [10], 11), (4, [], 2)])
def test_its_passes_equal_autograds(activation, norm, seen, hidden, given):
    torch.manual_seed(0)
    network = MLP(seen, hidden, activation, norm).with_output(given, 1.0)
    optimizer = FlatAdam(network, 0)
    passes = backprop.Backprop(network, optimizer)
    for rows in (7, 1, 40, 2, 3, 7):
        network.flat_weights.add_(0.1 * torch.randn_like(network.flat_weights))
        inputs, upstream = torch.randn(rows, seen, requires_grad=True), torch.randn(rows, given)
        outputs = network(inputs)
        optimizer.differentiate((outputs * upstream).sum(), keep_graph=True)
        by_weights, (by_inputs,) = optimizer.gradient.clone(), torch.autograd.grad(outputs, inputs, upstream)
        optimizer.gradient.fill_(7)

        close = {"rtol": 1e-4, "atol": 1e-4}
        np.testing.assert_allclose(passes.forward(inputs.detach()), outputs.detach(), **close)
        some = np.arange(1, rows, 2)
        found = passes.input_gradient(upstream.numpy()[some], some, slice(2, 4))
        np.testing.assert_allclose(found, by_inputs[some, 2:4], **close)
        assert (optimizer.gradient == 7).all()
        passes.backward(upstream.numpy())
        torch.testing.assert_close(optimizer.gradient, by_weights, **close)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_activations_are_exact_at_any_size_and_keep_nan(activation):
    network = MLP(1, [1], activation).with_output(1, 1.0)
    for layer in [*network][::2]:
        nn.init.ones_(layer.weight)
    sizes = torch.cat([torch.linspace(0, 12, 5000), torch.logspace(-30, 30, 61), torch.tensor([torch.inf, torch.nan])])
    inputs = torch.cat([sizes, -sizes]).unsqueeze(1)
    np.testing.assert_allclose(backprop.Backprop(network).forward(inputs), network(inputs).detach(), rtol=5e-7)


def test_it_declines_other_layers_and_types():
    assert backprop.supports(MLP(2, [3], "relu", norm=True).with_output(1, 1.0))
    others = [MLP(2, [3], name).with_output(1, 1.0) for name in ("silu", "tanh", "tanh", "tanh", "tanh", "tanh")]
    others[1].double(), others[2].to("meta"), others[3][0].register_forward_hook(print)
    others[4][1].forward = torch.sin
    others[5].pop(1)  # two linear layers with nothing between
    others += [MLP(2, [3], "tanh"), nn.Linear(2, 3, bias=False)]
    assert not any(map(backprop.supports, others))
    with pytest.raises(ValueError, match="can't compute"):
        backprop.Backprop(others[5])

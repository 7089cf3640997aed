"""Off the host the MLP, the GRU and the text reader run as operators, which must change nothing that a user can see."""

import copy
from contextlib import contextmanager

import pytest
import torch
from off_host import off_host
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from rollhouse.agents.policies.grounding import Grounding
from rollhouse.engine.text import encode_text
from rollhouse.nn.layers import GRU, MLP, run_with_output
from rollhouse.nn.words import WordHasher


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.grounding = Grounding(1, 4, 4, 8, None)
        del self.grounding.probes, self.grounding.pointer

    def forward(self, ids):
        return self.grounding.read({"text0": ids}, True)


def network(kind):
    """A module, its arguments, and a layer inside it."""
    torch.manual_seed(0)
    if kind == "mlp":
        return (mlp := MLP(3, [8, 8], "tanh").with_output(2, 1.0)), (torch.randn(2, 5, 3),), mlp[2]
    if kind == "gru":
        return (gru := GRU(3, 4)), (torch.randn(3, 2, 3), torch.randn(2, 4), torch.eye(3, 2).bool()), gru.from_state
    ids = WordHasher()(torch.from_numpy(encode_text(["put it down", "go", "go", "go"], 16))).view(2, 2, -1)
    return (reading := Reading()), (ids,), reading.grounding.reader.context.layers[1]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names += [function.name()] * (function.namespace == "rollhouse")
        return function(*args, **kwargs or {})


@contextmanager
def operators_run():
    """Gives the names of our operators that run inside, off the host."""
    with off_host(), Operators() as operators:
        yield operators.names


def gradients(module, output, **options):
    return torch.autograd.grad(output.square().sum(), [*module.parameters()], materialize_grads=True, **options)


each_kind = pytest.mark.parametrize("kind", ["mlp", "gru", "reader"])


@pytest.fixture(autouse=True)
def _own_stream():
    with torch.random.fork_rng(devices=[]):
        yield


@each_kind
def test_one_operator_runs_each_way(kind):
    module, args, _ = network(kind)
    expected = gradients(module, module(*args))
    with operators_run() as names:
        assert_close(gradients(module, module(*args)), expected)
    assert len(names) == 2


@each_kind
def test_gradients_can_be_differentiated(kind):
    module, args, _ = network(kind)

    def second_order():
        return gradients(module, torch.cat([g.flatten() for g in gradients(module, module(*args), create_graph=True)]))

    expected = second_order()
    with operators_run() as names:
        assert_close(second_order(), expected, rtol=1e-3, atol=1e-3)
    assert names


@each_kind
def test_it_compiles_as_one_graph(kind):
    module, args, _ = network(kind)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=False)
    with torch.profiler.profile() as profile:
        assert_close(gradients(module, compiled(*args)), gradients(module, module(*args)))
    assert len({event.name for event in profile.events() if event.name.startswith("rollhouse::")}) == 2


@each_kind
def test_torch_func_sees_the_weights_that_it_is_given(kind):
    module, args, _ = network(kind)
    other = copy.deepcopy(module)
    weights = {name: weight.detach().mul_(0.5) for name, weight in other.named_parameters()}
    with off_host():
        output = torch.func.functional_call(module, weights, args)
        found = torch.func.grad(lambda own: torch.func.functional_call(module, own, args).square().sum())(weights)
    assert_close((output, (*found.values(),)), (other(*args), gradients(other, other(*args))))


@each_kind
@pytest.mark.parametrize("change", ["hook", "prune", "patch", "parametrize"])
def test_a_changed_layer_is_run_as_it_was_changed(kind, change):
    module, args, layer = network(kind)
    plain = module(*args)
    if change == "hook":
        layer.register_forward_hook(lambda _, __, output: -output)
    elif change == "prune":
        prune.l1_unstructured(layer, "weight", 0.5)
        layer.weight_mask.zero_()  # only its hook applies this
    elif change == "patch":
        layer.forward = lambda input: -type(layer).forward(layer, input)
    else:
        torch.nn.utils.parametrize.register_parametrization(layer, "weight", nn.ReLU())
    changed = module(*args)
    assert (changed - plain).abs().max() > 1e-3
    with operators_run():
        assert_close(module(*args), changed)


@each_kind
def test_it_runs_under_autocast(kind):
    module, args, _ = network(kind)
    expected = module(*args)
    with operators_run(), torch.autocast("cpu", torch.bfloat16):
        output = module(*args)
    assert_close(output, expected, rtol=0.05, atol=0.02)
    assert all(gradient.dtype == torch.float32 for gradient in gradients(module, output))


def test_autocast_leaves_a_single_steps_state_in_float32():
    gru, (inputs, state, _), _ = network("gru")
    with torch.autocast("cpu", torch.bfloat16):
        assert gru(inputs[0], state).dtype == torch.float32


@pytest.mark.parametrize(
    ("widths", "activation", "norm", "dtype", "launches"),
    [
        ([8, 8], "relu", False, torch.float32, 1),
        ([8, 200], "relu", False, torch.float32, 0),
        ([8, 8], "silu", False, torch.float32, 0),
        ([8, 8], "relu", True, torch.float32, 0),
        ([8, 8], "relu", False, torch.float64, 0),
    ],
)
def test_a_trunk_and_its_output_are_one_stack_if_plain_and_narrow(widths, activation, norm, dtype, launches):
    trunk, output = MLP(3, widths, activation, norm).to(dtype), nn.Linear(widths[-1], 2, dtype=dtype)
    input = torch.randn(4, 3, dtype=dtype)
    expected = output(trunk(input))
    with operators_run() as names:
        assert_close(run_with_output(trunk, output, input), expected)
    assert len(names) == launches

import copy
import random
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from known_envs import Signal
from rehearsal import captured_pieces
from torch import nn

import rollhouse
from rollhouse.engine import capture
from rollhouse.engine.capture import captured, fused, loop, uncaptured
from rollhouse.engine.cuda_graph import CudaGraphs
from rollhouse.engine.execution import Execution, executing
from rollhouse.engine.tensors import copy_into
from rollhouse.errors import CaptureError, InputError

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    """A rehearsal on the CPU, or real graphs."""
    with executing(Execution(rehearse=request.param == "cpu")):
        yield torch.device(request.param)


@pytest.fixture
def rehearsing():
    with executing(Execution(rehearse=True)):
        yield


def test_on_a_plain_cpu_it_is_the_function():
    assert captured(print, CPU) is print


def test_each_call_does_its_work_once_on_its_own_arguments(device):
    total, calls = torch.zeros(2, device=device), []

    def add(values, rate, count, *, negate):
        calls.append(negate)
        total.add_(values["x"] * (-rate if negate else rate) + count)
        return {"doubled": 2 * total}

    step, expected = captured(add, device), torch.zeros(2)
    for index in range(20):
        values = torch.tensor([index, 1.0])
        result = step({"x": values.to(device)}, index / 2, index, negate=index % 2 == 1)
        expected += values * index / 2 * (-1) ** index + index
        assert result["doubled"].cpu().equal(2 * expected)
    assert len(calls) <= 8


def test_a_tensor_that_came_twice_is_not_overwritten_when_another_comes(device):
    step, kept = captured(lambda values: values + 1, device), torch.zeros(3, device=device)
    for index in range(6):
        assert step(kept.fill_(index)).tolist() == [index + 1] * 3
    for index in range(6):
        assert step(torch.full((3,), 10.0 * index, device=device)).tolist() == [10 * index + 1] * 3
    assert kept.tolist() == [5] * 3


def test_python_between_graphs_runs_in_every_replay(device):
    seen, state = [], torch.ones((), device=device)

    def step():
        doubled = 2 * state
        uncaptured(lambda: seen.append(doubled.add_(1).item()))
        state.copy_(doubled)

    step = captured(step, device)
    for _ in range(7):
        step()
    assert seen == [3, 7, 15, 31, 63, 127, 255] and state == 255


def test_gradients_and_random_draws_are_replayed(rehearsing):
    def trained(wrap):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.LayerNorm(8), nn.Linear(8, 1))

        def step(inputs):
            gradients = torch.autograd.grad(network(inputs).square().mean(), [*network.parameters()])
            torch._foreach_sub_([weights.detach() for weights in network.parameters()], gradients, alpha=0.1)

        step = wrap(step)
        for _ in range(8):
            step(torch.randn(5, 3))
        return network.state_dict()

    torch.testing.assert_close(trained(lambda step: captured(step, CPU)), trained(lambda step: step), rtol=0, atol=0)


@dataclass
class Settings:
    scale: float = 1.0


class Scaler:
    shift = 0.0

    def __init__(self):
        self.settings, self.tables = Settings(), {"bias": torch.zeros(())}
        self.apply = captured(self._apply, CPU)

    def _apply(self, values):
        return values * self.settings.scale + self.shift + self.tables["bias"]


@pytest.mark.parametrize(
    "change",
    [
        lambda scaler: setattr(scaler.settings, "scale", 3.0),
        lambda scaler: setattr(scaler, "shift", 2.0),
        lambda scaler: scaler.tables.update(bias=torch.tensor(2.0)),
    ],
)
def test_a_changed_attribute_is_not_frozen(rehearsing, change):
    scaler = Scaler()
    assert [scaler.apply(torch.ones(())).item() for _ in range(6)] == [1] * 6
    copied = copy.deepcopy(scaler)
    change(scaler)
    assert [scaler.apply(torch.ones(())).item() for _ in range(6)] == [3] * 6
    assert copied.apply(torch.ones(())) == 1


def test_an_attribute_that_keeps_changing_is_named(rehearsing):
    scaler = Scaler()
    with pytest.raises(CaptureError, match=r"Scaler\.shift keeps changing"):
        for index in range(100):
            scaler.shift = index // 5
            assert scaler.apply(torch.ones(())) == 1 + index // 5


class Faulty:
    def __init__(self):
        self.count, self.kept, self.history = 0, torch.zeros(3), []
        self.generator = np.random.default_rng(0)

    def appends(self, x):
        self.history.append(x)

    def explores(self, x):
        return -x if self.generator.random() < 1e-9 else x

    def rebinds(self, x):
        self.kept = self.kept + x

    def counts(self, x):
        self.count += 1

    def freezes(self, x):
        self.history.append(0)
        return x * len(self.history)

    def branches(self, x):
        self.history.append(0)
        return x.sin() if len(self.history) % 2 else x.cos()


FAULTS = {
    "item reads": lambda x: x.sum().item(),
    "__bool__ reads": lambda x: x if x.sum() else -x,
    "tolist reads": lambda x: x.tolist(),
    "tensor copies Python data": lambda x: x + torch.tensor([1.0, 2, 3], device=x.device),
    "NumPy data is copied": lambda x: x + torch.from_numpy(np.ones(3)),
    "a list as an index": lambda x: x[[0, 1]],
    "a boolean index": lambda x: x[x > 0],
    "a number assigned through a tensor index": lambda x: x.clone().__setitem__(x.long(), 2),
    "_unique2 waits": lambda x: x.unique(),
    "_linalg_eigh waits": lambda x: torch.linalg.eigh(x.diag()),
    "arange without device=": lambda x: x + torch.arange(3),
    "a tensor is replaced": Faulty().rebinds,
    "2 became 3": Faulty().freezes,
    "two calls take different branches": Faulty().branches,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_rehearsal_names_the_line_that_a_graph_would_refuse_or_freeze(rehearsing, fault):
    step = captured(FAULTS[fault], CPU)
    with pytest.raises(CaptureError, match=rf"test_capture\.py:\d+: .*{fault}"):
        for _ in range(3):
            step(torch.ones(3))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (Faulty().counts, "Faulty.count"),
        (Faulty().appends, "Faulty.history"),
        (Faulty().explores, "Faulty.generator"),
        (lambda x: x if np.random.rand() < 2 else -x, "NumPy's global generator"),
        (lambda x: x if random.random() < 2 else -x, "Python's random generator"),
    ],
)
def test_python_work_that_a_graph_would_skip_is_named(rehearsing, function, name):
    step = captured(function, CPU)
    with pytest.raises(CaptureError, match=f"it changes {name}"):
        for _ in range(3):
            step(torch.ones(3))


def test_state_may_be_swapped_in_place():
    state = {"a": torch.zeros(2), "b": torch.arange(2.0)}
    copy_into(state, {"a": state["b"].view(2), "b": state["a"]})
    assert (state["a"].tolist(), state["b"].tolist()) == ([0, 1], [0, 0])


def test_what_a_gpu_allows_is_not_refused(device):
    def allowed(x):
        own = x.clone()
        own[0], own[x > 2] = 7.0, 0.0
        return own + nn.functional.one_hot(x.long(), 3 + 20)[:, 1] + x.view(torch.int32).sign()

    step = captured(allowed, device)
    for index in range(6):
        x = torch.arange(3.0, device=device) + index
        assert step(x).equal(allowed(x))
    assert all(variant.graph for variant in step.variants.values())


def test_only_a_loops_body_is_compiled_and_past_the_usual_limit_of_shapes():
    sizes = []

    def backend(graph, _):
        sizes.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return graph.forward

    body = fused(lambda x: x.sin() + 1)

    @loop
    def repeated(x):
        for _ in range(50):
            x = body(x)
        return x

    with executing(Execution(compiler=backend, rehearse=True)):
        for width in range(2, 12):
            step = captured(fused(lambda x: 2 * repeated(x.cos())), CPU)
            for _ in range(5):
                assert step(x := torch.rand(width)).equal(2 * repeated(x.cos()))
    assert max(sizes) == 2 and sizes.count(2) == 10


class TapedGraphs(capture.Tape):
    """Stands in for CUDA's graphs, whose recording runs nothing."""

    failing = False

    def recording(self):
        if self.failing:
            raise RuntimeError("operation not permitted when stream is capturing")
        return super().recording()


@pytest.mark.parametrize(
    ("function", "failing", "cause"), [(FAULTS["item reads"], False, "item"), (abs, True, "operation")]
)
def test_outside_a_rehearsal_a_refusal_warns_and_runs_eagerly(function, failing, cause, monkeypatch):
    monkeypatch.setattr(capture, "CudaGraphs", TapedGraphs)
    monkeypatch.setattr(TapedGraphs, "failing", failing)
    step = capture.Captured(function, CPU, Execution())
    with pytest.warns(RuntimeWarning, match=f"runs eagerly: .*{cause}") as caught:
        assert [float(step(torch.tensor(1.0 * index))) for index in range(8)] == [*range(8)]
    assert len(caught) == 1


@pytest.mark.parametrize("fails", [False, True])
def test_cuda_graphs_are_each_closed_and_replay_in_order(fails):
    log = mock.Mock()
    with mock.patch.multiple(torch.cuda, CUDAGraph=lambda: log, graph_pool_handle=lambda: 7, synchronize=print):
        graphs = CudaGraphs(CPU)
        with pytest.raises(KeyError) if fails else nullcontext(), graphs.recording():
            graphs.interrupt(log.between)
            if fails:
                raise KeyError
    assert [name for name, *_ in log.mock_calls] == ["capture_begin", "capture_end"] * 2
    graphs.replay()
    assert [name for name, *_ in log.mock_calls[4:]] == ["replay", "between", "replay"]


@pytest.mark.parametrize("name", ["rollhouse/CartPole-v1", "toy_envs:Corridor"])
def test_an_envs_own_step_is_replayed_and_keeps_the_contract(device, name):
    with captured_pieces() as replays:
        rollhouse.check(rollhouse.make(name, 4, device))
    assert replays["NativeEnv._step_alone"] > 20 or device.type == "cuda"


def test_an_illegal_action_is_refused_off_the_host_too(device):
    env = rollhouse.make(Signal, 3, device)
    env.reset()
    for _ in range(6):
        env.step(torch.tensor([0, 1, 0], device=device) + int(env.action_space.start))
    with pytest.raises(InputError, match="env 2 was given an action outside Discrete"):
        env.step(torch.tensor([0, 1, 99], device=device) + int(env.action_space.start))
        env.reset()
    env.reset()


def test_a_task_past_the_end_is_refused_off_the_host_too(device):
    with pytest.raises(InputError, match="there is no task 7"):
        rollhouse.make("toy_envs:Corridor", 1, device).reset(task=torch.tensor([7], device=device))

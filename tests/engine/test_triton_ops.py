"""When an operator trusts its kernel. The launchers here are plain torch, so they need no Triton."""

import sys
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor

from rollhouse.engine.triton_ops import triton_op

_NUMBERS = count()


@pytest.fixture
def doubling(monkeypatch):
    """Makes an operator with this launcher, and the list of the forms that it runs."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    def make(fill, module="a_launcher", tolerance=0.0):
        calls = []

        def double(values: Tensor) -> list[Tensor]:
            calls.append("torch")
            return [2 * values]

        def launch(results, values):
            calls.append("kernel")
            assert values.is_contiguous()
            results[0].copy_(fill(values))

        monkeypatch.setitem(sys.modules, "a_launcher", SimpleNamespace(launch=launch))
        double.__name__ = f"double{next(_NUMBERS)}"
        return triton_op(f"{module}:launch", lambda values: [values.new_empty(values.shape)], tolerance)(double), calls

    return make


def test_each_shape_is_compared_once(doubling):
    double, calls = doubling(lambda values: values * 2.001, tolerance=0.01)
    for shape in ((2, 3), (2, 3), (4, 3)):
        assert double(torch.ones(shape).T)[0].equal(torch.full(shape, 2.001).T)
    assert calls == ["torch", "kernel", "kernel", "torch", "kernel"]


@pytest.mark.parametrize(
    ("fill", "module", "cause"),
    [
        (lambda values: 3 * values, "a_launcher", "differ"),
        (lambda values: values * torch.nan, "a_launcher", "differ"),
        (lambda values: 1 / 0, "a_launcher", "ZeroDivisionError"),
        (None, "not_installed", "No module named 'not_installed'"),
    ],
)
def test_a_wrong_or_missing_kernel_is_dropped_with_one_warning(doubling, fill, module, cause):
    double, calls = doubling(fill, module, tolerance=0.1)
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        assert [double(torch.ones(size))[0].tolist() for size in (1, 1, 2)] == [[2], [2], [2, 2]]
    assert len(warned) == 1 and calls[-2:] == ["torch", "torch"]


def test_results_that_are_not_finite_settle_nothing(doubling):
    double, calls = doubling(lambda values: 2 * values)
    double(torch.tensor([torch.nan])), double(torch.ones(1))
    assert calls == ["torch", "torch", "kernel"]


def test_the_cpu_runs_the_torch_form(doubling, monkeypatch):
    double, calls = doubling(lambda values: 2 * values)
    monkeypatch.delenv("TRITON_INTERPRET")
    double(torch.ones(1))
    assert double(torch.ones(3, device="meta"))[0].shape == (3,) and calls == ["torch"]

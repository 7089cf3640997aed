"""Each Triton kernel gives the CPU's values in the interpreter and on CUDA, and compiles for an H100."""

import json
import os
import subprocess
import sys

import pytest
import torch

cases = pytest.importorskip("triton_cases", exc_type=ModuleNotFoundError)
h100 = pytest.importorskip("h100_kernels", exc_type=ModuleNotFoundError)
ALL = cases.CASES | cases.LONGER
QUICK_TO_COMPILE = ("drawing", "a tanh stack", "frames with geometry")


@pytest.mark.parametrize(
    "names", [cases.CASES, pytest.param(cases.LONGER, marks=pytest.mark.slow)], ids=["few", "more"]
)
def test_the_interpreter_gives_the_cpus_values(names):
    command = [sys.executable, cases.__file__, *names]
    outcomes = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}))
    for name in names:
        assert isinstance(outcomes[name], int) and outcomes[name] > 0, f"{name}: {outcomes[name]}"


@pytest.fixture
def precision(request):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(request.param)
    yield request.param
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("precision", ["high", pytest.param("highest", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("name", [n if n in QUICK_TO_COMPILE else pytest.param(n, marks=pytest.mark.slow) for n in ALL])
def test_the_kernels_compile_for_an_h100(name, precision):
    with cases.counting_launches(), h100.Compiling() as compiling:
        ALL[name]("cpu")
    assert compiling.kernels
    for kernel in compiling.kernels.values():
        assert kernel.metadata.shared <= h100.SHARED_BYTES
        assert "atom." not in kernel.asm["ptx"]
        assert (".tf32" in kernel.asm["ptx"]) == (precision == "high" and "tt.dot" in kernel.asm["ttir"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_cuda_gives_the_cpus_values(name):
    with cases.counting_launches() as launches:
        ALL[name]("cuda")
    assert launches.call_count


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["high"], indirect=True)
@pytest.mark.parametrize("name", ["reading", "a tanh stack", "the default gru"])
def test_no_kernel_is_dropped_under_tf32(name, precision):
    with cases.counting_launches() as launches:
        ALL[name]("cuda", tolerance=0.2)
    assert launches.call_count == 2

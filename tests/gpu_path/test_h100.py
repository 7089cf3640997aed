"""The check that stands in for compiling on a GPU finds what it should."""

import pytest
import torch

h100 = pytest.importorskip("h100", reason="needs triton")


def test_it_lowers_the_gradient_too_and_counts_each_launch():
    layer, inputs = torch.nn.Linear(8, 8), torch.randn(32, 8)
    forward, backward = h100.lowered(lambda: (layer(inputs).tanh() * 2).square()).graphs
    assert forward.launches == ["extern_kernels.addmm", forward.launches[1]] and forward.kernels == 1
    assert backward.name.endswith(" backward") and "extern_kernels.mm" in backward.launches
    assert "device_str='cuda'" in forward.code


def test_it_raises_what_triton_refuses():
    with pytest.raises(Exception, match="out of range for type int32"):
        h100.lowered(lambda keys: keys + (torch.arange(4) + 1) * (2**62 + 1), torch.arange(4))

"""What the tests of the GPU path share: the documented exceptions, and a few steps without values."""

import re
from pathlib import Path

import pytest
import torch

from rollhouse.agents.policies.scripted import RandomPolicy

PAGE = Path(__file__).parents[2] / "docs" / "gpu.md"


def exceptions(kind):
    """The names that the page's table gives as not captured."""
    return set(re.findall("`(.+?)`", " ".join(re.findall(rf"^\| {kind} \|(.*?)\|", PAGE.read_text(), re.MULTILINE))))


def every(cases, slow=()):
    return pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.slow] * (c in slow)) for c in cases])


def on(device):
    """That device, and CUDA where there is one."""
    return pytest.mark.parametrize("device", [device, pytest.param("cuda", marks=pytest.mark.gpu)])


def assert_steps_on_meta(env):
    keys = torch.zeros(env.num_envs, dtype=torch.int64, device="meta")
    first = env.reset()
    step = env.step(RandomPolicy(env).act(first, {}, keys, False).action, active=keys == 0)
    assert env.capturable and step.reward.is_meta
    torch.testing.assert_close(step.obs, first.obs)  # on meta: shapes and dtypes
    torch.testing.assert_close(step.final_obs, first.obs)

"""What no other file shows of stepping without a read on the host."""

import pytest
import torch

import rollhouse
from rollhouse.agents.scripted import RandomPolicy
from rollhouse.envs.wrappers import wrap
from rollhouse.ids import NATIVE_ENVS

ONE_OF_EACH_CLASS = {native.batched: name for name, native in NATIVE_ENVS.items()}.values()
WRAPPED = {"rollhouse/Detour-v0": ["shaping:progress=1"], "rollhouse/Pendulum-v1": ["action-scale:0.5"]}


@pytest.mark.parametrize("name", ONE_OF_EACH_CLASS)
def test_every_native_env_steps_on_meta(name):
    env = wrap(rollhouse.make(name, 2, "meta"), WRAPPED.get(name, []))
    actions = RandomPolicy(env).act(env.reset(), {}, torch.zeros(2, dtype=torch.int64, device="meta"), False).action
    assert env.capturable and env.step(actions).reward.is_meta

"""The safe envs' Triton kernels, held to their CPU kernels in scenes full of contacts."""

import torch
from torch.testing import assert_close

from rollhouse.engine import random
from rollhouse.engine.execution import Execution, executing
from rollhouse.engine.tensors import tree_map
from rollhouse.envs.safe import world as w
from rollhouse.envs.safe.env import SafeNavigation


def navigating(device, robot="point", task="goal", level=1, envs=3, steps=2):
    host, other = (SafeNavigation(1, where, robot=robot, task=task, level=level) for where in ("cpu", device))
    keys, off_host = torch.arange(envs), Execution(rehearse=True)
    state = host.initial(keys, None)
    with executing(off_host):
        assert_close(other.initial(keys.to(device), None), state, rtol=0, atol=1e-12, check_device=False)

    # Everything is pulled together and set moving, and the first env is at its goal.
    robots, things, world = *state.values(), host._world
    robots[:, : w.ANGLE] *= 0.2
    things[..., : w.ANGLE] *= 0.2
    things[:, world.last_group :, w.VX : w.HOME_X] = random.signed_uniform(keys, 3).unsqueeze(1)
    things[0, robots[0, w.TARGET].long() if world.buttons else world.goal, : w.ANGLE] = robots[0, : w.ANGLE] + 0.05
    reached = costs = 0
    for step in range(steps):
        actions, own_keys = random.signed_uniform(keys + 100 * step, 2) * 0.1, keys + step
        with executing(off_host):
            moved = tree_map(lambda tensor: tensor.to(device), state), actions.to(device), own_keys.to(device)
            actual, found = other.transition(*moved)
            seen = other.observe(actual)
        state, outcome = host.transition(state, actions, own_keys)
        assert_close(actual, state, rtol=1e-9, atol=1e-9, check_device=False)
        assert_close((found.reward, found.cost), (outcome.reward, outcome.cost), check_device=False)
        assert_close(seen, host.observe(state), rtol=1e-6, atol=1e-6, check_device=False)
        reached, costs = reached + (outcome.reward > 0.7).sum(), costs + outcome.cost.sum()
    assert reached and costs

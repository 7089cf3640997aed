import math

import pytest
import torch

from rollhouse.envs.marginal.linear_cliff import LinearCliff
from rollhouse.envs.marginal.orbit import Orbit
from rollhouse.errors import InputError


def play(env, error, steps):
    """The observations `[steps, N, ...]` and the returns, under the expert's action plus `error(obs)`."""
    env.autoreset = False
    step, seen, total, active = env.reset(), [], 0, torch.ones(env.num_envs, dtype=torch.bool)
    for _ in range(steps):
        seen.append(step.obs.double())
        step = env.step(env.expert_action() + error(step.obs), active)
        total, active = total + step.reward, active & ~step.done
    return torch.stack(seen), total


def test_the_orbits_expert_leaves_a_pure_rotation_and_a_small_error_ends_it():
    gains = torch.tensor([[0.0], [0.0], [0.02], [-0.02]])
    seen, returns = play(Orbit(4), lambda obs: gains * obs, 200)
    points = torch.view_as_complex(seen[:, :2].contiguous())
    assert (points[1:] / points[:-1] - complex(math.cos(0.1), math.sin(0.1))).abs().max() < 1e-6
    assert (returns == 200).tolist() == [True, True, False, False]


def test_the_spring_is_marginally_stable():
    gains = torch.tensor([[0.0], [0.01], [-0.01]])
    seen, returns = play(LinearCliff(3), lambda obs: gains * obs[:, 1:], 700)
    amplitude = seen[..., 0].abs().unflatten(0, (-1, 100)).amax(1)
    assert (returns == 700).tolist() == [True, False, True]
    assert (amplitude[-1] / amplitude[0])[::2].tolist() == pytest.approx([1, math.exp(-600 * 0.01 / 20)], rel=0.02)


def test_equal_cloning_losses_give_very_different_costs():
    gains = torch.tensor([[0.01], [-0.01]])
    seen, _ = play(LinearCliff(2, cliff=1e5, integrator=True), lambda obs: gains * obs, 1000)
    extra = (seen[..., 0] / seen[0, :, 0]).square() - 1
    assert [extra[:100, 0].sum(), *extra.sum(0)] == pytest.approx([214.2297, 2.185503e10, -949.7487], rel=1e-5)


def test_a_cliff_that_the_expert_would_cross_is_refused():
    with pytest.raises(InputError, match="cliff must be"):
        LinearCliff(cliff=1.0)

import itertools

import numpy as np
import torch

from rollhouse.envs.teams.matrix_game import MatrixGame


def test_the_default_pays_only_for_agreeing():
    env = MatrixGame(9)
    env.reset()
    step = env.step(torch.cartesian_prod(torch.arange(3), torch.arange(3)))
    assert step.reward.T.tolist() == [[5, -20, -20, -20, 10, -20, -20, -20, 20]] * 2
    assert step.terminated.all()
    assert env.step(env.expert_action()).reward.unique().tolist() == [20]


def test_each_agent_indexes_its_own_axis():
    payoff = np.random.default_rng(0).integers(100, size=(4, 1, 3, 2)).T  # not in C order
    joint = list(itertools.product(*map(range, payoff.shape)))
    env = MatrixGame(len(joint), payoff=payoff)
    first = env.reset().obs.clone()
    assert [space.n for space in env.team.action_spaces] == [2, 3, 1, 4]
    step = env.step(torch.tensor(joint).unsqueeze(-1))
    assert step.reward.tolist() == [[payoff[actions]] * 4 for actions in joint]
    assert torch.equal(step.final_obs, first)
    assert (env.step(env.expert_action()).reward == payoff.max()).all()

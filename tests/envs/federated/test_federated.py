import math

import pytest
import torch

import rollhouse
from rollhouse.envs.federated.continuous_mdp import ContinuousMDP
from rollhouse.envs.federated.fixed_point import sarsa_fixed_point
from rollhouse.envs.federated.joined import ConcatEnv
from rollhouse.envs.federated.random_mdp import RandomMDP
from rollhouse.errors import InputError

SPREADS = {"kernel_spread": 0.5, "reward_spread": 0.3}


def model(to_second, reward):
    """Two states, from the chance of going to the second after each action."""
    chances = torch.tensor(to_second, dtype=torch.float64).expand(2, -1)
    return torch.stack([1 - chances, chances], -1), torch.tensor(reward).double().unsqueeze(1).expand_as(chances)


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomMDP(3, max_episode_steps=6, states=7, client=2, **SPREADS),
        lambda: ContinuousMDP(3, max_episode_steps=6, client=2, **SPREADS),
        lambda: ConcatEnv([rollhouse.make("CartPole-v1", count, workers=0, max_episode_steps=6) for count in (1, 2)]),
    ],
)
def test_the_contract(make):
    with make() as env:
        rollhouse.check(env)


@pytest.mark.parametrize(("temperature", "first"), [(math.inf, 0.275), (1.0, 0.305316)])
def test_the_fixed_point_follows_the_policy(temperature, first):
    found = sarsa_fixed_point([model([0.1, 0.8], [0, 1])], torch.eye(4).double().view(2, 2, 4), 0.5, temperature)
    assert found.tolist() == pytest.approx([first, first + 0.35, first + 1, first + 1.35], abs=1e-6)


def test_a_federations_fixed_point_is_not_that_of_the_mean_mdp():
    features = torch.tensor([1.0, 0.0]).double().view(2, 1, 1)
    found = [
        sarsa_fixed_point([model([1 - chance], [1, 0]) for chance in chances], features, 0.5, 1.0).item()
        for chances in ([0.2], [0.8], [0.2, 0.8], [0.5])
    ]
    assert found == pytest.approx([1.111111, 1.666667, 1.515152, 1.333333], abs=1e-6)


def test_each_row_follows_its_clients_model():
    env, clients = RandomMDP(30_000, states=3, **SPREADS), torch.arange(30_000) % 2 * 4
    env.assign(clients)
    states, actions = env.reset().obs, torch.arange(30_000) % 3
    step = env.step(actions)
    for client in (0, 4):
        kernel, reward = env.model(client)
        rows = clients == client
        counts = torch.bincount((9 * states + 3 * actions + step.obs)[rows], minlength=27).view(3, 3, 3).double()
        torch.testing.assert_close(counts / counts.sum(-1, keepdim=True), kernel, rtol=0, atol=0.04)
        assert step.reward[rows].equal(reward[states, actions][rows].float())
    assert env.model(0)[0].equal(RandomMDP(states=3).model(5)[0])
    assert not any(map(torch.equal, env.model(0), env.model(4)))


def test_the_continuous_fixed_point():
    found = ContinuousMDP().fixed_point(gamma=0.5, temperature=1.0) / math.sqrt(3)
    assert found.tolist() == pytest.approx([1.001939, 1, 1.25], abs=1e-6)


@pytest.mark.parametrize(
    "kwargs", [{"states": 1}, {"client": -1}, {"kernel_spread": -1.0}, {"reward_spread": math.nan}]
)
def test_bad_arguments(kwargs):
    with pytest.raises(InputError, match=next(iter(kwargs))):
        RandomMDP(**kwargs)

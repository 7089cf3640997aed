"""What all team envs owe: PettingZoo's contract, and clear errors."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from pettingzoo.test import parallel_api_test, parallel_seed_test, state_test
from pettingzoo.utils.conversions import parallel_to_aec

import rollhouse
from rollhouse.envs.export import to_pettingzoo
from rollhouse.errors import InputError

CONTINUOUS = {"continuous_actions": True}
ONE_OF_EACH = [
    ("MatrixGame", {"payoff": [[1, -2, 3], [4, 5, -6]]}),
    ("Spread", {}),
    ("Reference", CONTINUOUS),
    ("SpeakerListener", {}),
    ("Skirmish", {}),
    ("Evacuation", {"agents": 4}),
]
OTHER_FORMS = [
    ("MatrixGame", {}),
    ("Spread", CONTINUOUS),
    ("Reference", {}),
    ("SpeakerListener", CONTINUOUS),
    ("Skirmish", {"map": "2s3z"}),
    ("Skirmish", {"map": "5m_vs_6m"}),
]
FORMS = ONE_OF_EACH + OTHER_FORMS
every_form = pytest.mark.parametrize(("name", "kwargs"), FORMS)


def make(name, num_envs=1, device="cpu", **kwargs):
    return rollhouse.make(f"rollhouse/{name}-v0", num_envs=num_envs, device=device, **kwargs)


@pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo")  # advice, such as against mpe2's infinite bounds
@every_form
def test_passes_pettingzoos_tests(name, kwargs):
    def team():
        return to_pettingzoo(make(name, **kwargs))

    parallel_api_test(team())
    parallel_seed_test(team)
    state_test(parallel_to_aec(team()), team(), num_cycles=3)


@pytest.mark.parametrize(("name", "kwargs"), ONE_OF_EACH)
def test_pictures_follow_the_episode(name, kwargs):
    env = to_pettingzoo(make(name, **kwargs), render_mode="rgb_array")
    env.reset(seed=0)
    first = env.render()
    for agent in env.agents:
        env.action_space(agent).seed(1)
    while env.agents:
        env.step({agent: env.action_space(agent).sample() for agent in env.agents})
    assert (first.shape, first.dtype) == ((480, 480, 3), np.uint8)
    assert (env.render() != first).any()
    with pytest.raises(InputError, match="no render mode 'ansi'"):
        env.batch.render(mode="ansi")


@pytest.mark.parametrize("maker", [gym.make, gym.make_vec])
def test_gymnasium_points_to_pettingzoo(maker):
    with pytest.raises(InputError, match=r"has a team; use .*to_pettingzoo"):
        maker("rollhouse/Spread-v0")


@pytest.mark.parametrize(
    ("name", "kwargs", "actions", "cause"),
    [
        ("Spread", {}, [[0, 5, 0]], r"action 5 of agent 'agent_1' is outside Discrete\(5\)"),
        ("Skirmish", {}, [[0, 0, -1]], "action -1 of agent 'ally_2'"),
        ("Skirmish", {}, [[0.5, 0, 0]], "must be integers"),
        ("SpeakerListener", {}, [[[3], [3]]], r"agent 'speaker_0' is outside Discrete\(3\)"),
        ("SpeakerListener", CONTINUOUS, [[[0] * 5, [0, np.nan, 0, 0, 0]]], "nan.* of agent 'listener_0'"),
    ],
)
def test_an_action_outside_its_space_is_refused_unless_its_row_rests(name, kwargs, actions, cause):
    env, actions = make(name, **kwargs), torch.tensor(actions)
    first = env.reset().obs.clone()
    with pytest.raises(InputError, match=cause):
        env.step(actions)
    if "integers" not in cause:
        assert torch.equal(env.step(actions, torch.tensor([False])).obs, first)


@pytest.mark.parametrize(
    ("name", "kwargs", "cause"),
    [
        ("MatrixGame", {"payoff": [[1, 2], [3]]}, "one length at each depth"),
        ("MatrixGame", {"payoff": [["1", "2"]]}, "lists of numbers"),
        ("MatrixGame", {"payoff": [[]]}, "lists of numbers"),
        ("MatrixGame", {"payoff": 3}, "lists of numbers"),
        ("MatrixGame", {"payoff": [1, np.nan]}, "finite"),
        ("MatrixGame", {"payoff": [1, 1e40]}, "finite"),
        ("Spread", {"N": 0}, "N must be"),
        ("Spread", {"max_cycles": 0}, "max_cycles"),
        ("Spread", {"continuous_actions": "false"}, "true or false"),
        ("Reference", {"local_ratio": 2}, "local_ratio"),
        ("Skirmish", {"map": "5m_v_6m"}, "did you mean '5m_vs_6m'"),
    ],
)
def test_bad_arguments_are_named(name, kwargs, cause):
    with pytest.raises(InputError, match=cause):
        make(name, **kwargs)

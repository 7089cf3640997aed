from importlib import import_module

import numpy as np
import pytest
import torch
from scipy import stats

from rollhouse.envs.export import to_pettingzoo
from rollhouse.envs.teams import spread
from rollhouse.envs.teams.reference import Reference
from rollhouse.envs.teams.speaker_listener import SpeakerListener
from rollhouse.envs.teams.spread import Spread

MODULES = {Spread: "simple_spread_v4", Reference: "simple_reference_v3", SpeakerListener: "simple_speaker_listener_v4"}


def copy_start(world, batch):
    movers = [agent for agent in world.agents if agent.movable]
    for name, entities in (("position", movers), ("landmarks", world.landmarks)):
        batch.state[name][0] = torch.from_numpy(np.array([entity.state.p_pos for entity in entities]))
    if "goal" in batch.state:
        knowing = [next(agent for agent in world.agents if agent._goal_a is mover) for mover in movers]
        batch.state["goal"][0] = torch.tensor([world.landmarks.index(agent.goal_b) for agent in knowing])


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(
    ("make", "kwargs"),
    [
        (Spread, {}),
        (Spread, {"N": 6, "local_ratio": 0.3, "max_cycles": 12}),  # crowded, so with many contacts
        (Spread, {"N": 1}),
        (Reference, {"local_ratio": 0.8}),
        (SpeakerListener, {}),
    ],
)
def test_whole_episodes_match_mpe2(make, kwargs, continuous):
    kwargs = kwargs | {"continuous_actions": continuous}
    ours, theirs = to_pettingzoo(make(**kwargs)), import_module(f"mpe2.{MODULES[make]}").parallel_env(**kwargs)
    assert (ours.possible_agents, ours.state_space) == (theirs.possible_agents, theirs.unwrapped.state_space)
    for number, agent in enumerate(ours.possible_agents):
        assert ours.observation_space(agent) == theirs.observation_space(agent)
        assert ours.action_space(agent) == theirs.action_space(agent)
        ours.action_space(agent).seed(number)
    for seed in range(3):
        ours.reset(seed=seed), theirs.reset(seed=seed)
        copy_start(theirs.unwrapped.world, ours.batch)
        np.testing.assert_allclose(ours.batch.global_state(ours.batch.state)[0], theirs.state(), atol=1e-6)
        while theirs.agents:
            actions = {agent: ours.action_space(agent).sample() for agent in theirs.agents}
            if continuous and seed == 2:
                actions = {agent: 2 * action - 0.5 for agent, action in actions.items()}  # both clip
            got, wanted = ours.step(actions), theirs.step(actions)
            for agent in actions:
                np.testing.assert_allclose(got[0][agent], wanted[0][agent], atol=1e-6)
            assert got[1] == pytest.approx(wanted[1], abs=1e-5)
            assert (got[2], got[3], ours.agents) == (wanted[2], wanted[3], theirs.agents)
            np.testing.assert_allclose(ours.state(), theirs.state(), atol=1e-6)


@pytest.mark.parametrize("make", MODULES)
def test_starts_are_uniform_and_independent(make):
    env = make(10_000)
    env.reset()
    places = torch.cat([env.state["position"], env.state["landmarks"]], 1).flatten(1)
    assert all(stats.kstest(column, "uniform", (-1, 2)).pvalue > 1e-3 for column in places.T)
    goals = env.state.get("goal", places[:, :0])
    assert all(stats.chisquare(column.bincount(minlength=3)).pvalue > 1e-3 for column in goals.T)
    correlations = torch.cat([places, goals], 1).T.corrcoef()
    assert (correlations - torch.eye(len(correlations))).abs().max() < 0.04


@pytest.mark.parametrize("continuous", [False, True])
def test_spreads_kernels_equal_its_torch_form(continuous, monkeypatch):
    env, generator = Spread(300, N=4, local_ratio=0.3, continuous_actions=continuous), torch.Generator().manual_seed(0)
    env.reset()
    state = env.state | {"velocity": torch.randn(300, 4, 2, generator=generator, dtype=torch.float64)}
    state["position"][0, 1] = state["position"][0, 0]  # where mpe2 gives NaN
    actions = torch.randn(300, 4, 5, generator=generator)
    actions = actions if continuous else actions.argmax(-1)

    def advance():
        after, outcome = env.transition(state, actions, torch.arange(300))
        return after, outcome.reward, env.observe(after)

    by_kernels = advance()
    monkeypatch.setattr(spread, "on_host", lambda _: False)
    torch.testing.assert_close(by_kernels, advance())
    assert (by_kernels[1].std(-1) > 0).sum() > 30  # rows with a collision


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("make", [Reference, SpeakerListener])
def test_the_talking_tasks_kernels_equal_their_torch_forms(make, continuous, monkeypatch):
    def run():
        env, generator, views = make(50, continuous_actions=continuous), torch.Generator().manual_seed(0), []
        env.reset()
        for _ in range(30):
            draws = torch.rand(50, 2, env.action_space.shape[0] if continuous else 1, generator=generator)
            counts = None if continuous else torch.tensor([[space.n] for space in env.team.action_spaces])
            actions = 2 * draws - 0.5 if continuous else (draws * counts).long().view(50, 2, *env.action_space.shape)
            step = env.step(actions)
            views.append((step.obs, step.state, step.reward, step.terminated))
        return views

    by_kernels = run()
    monkeypatch.setattr(f"{make.__module__}.on_host", lambda _: False)
    torch.testing.assert_close(by_kernels, run())

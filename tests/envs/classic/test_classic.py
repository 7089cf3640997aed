import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats

from rollhouse.envs.classic import cartpole, pendulum
from rollhouse.envs.classic.cartpole import CartPole
from rollhouse.envs.classic.pendulum import Pendulum
from rollhouse.errors import InputError

both = pytest.mark.parametrize("make", [CartPole, Pendulum])


@pytest.mark.parametrize("expert", [False, True])
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"sutton_barto_reward": True}),
        ("Pendulum-v1", {}),
        ("Pendulum-v1", {"g": 4}),
    ],
)
def test_whole_episodes_match_gymnasium(name, kwargs, expert):
    ours, theirs = gym.make(f"rollhouse/{name}", **kwargs), gym.make(name, **kwargs)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.spec.max_episode_steps == theirs.spec.max_episode_steps
    assert ours.spec.reward_threshold == theirs.spec.reward_threshold
    ours.action_space.seed(0)
    for seed in range(2):
        ours.reset(seed=seed), theirs.reset(seed=seed)
        theirs.unwrapped.state = ours.unwrapped.batch.state["physics"][0].numpy().copy()
        for step in range(501):
            action = ours.unwrapped.expert_action() if expert else ours.action_space.sample()
            action = action * 1.5 if name == "Pendulum-v1" else action  # beyond the limits at times
            got, wanted = ours.step(action), theirs.step(action)
            np.testing.assert_allclose(got[0], wanted[0], atol=1e-4)
            assert got[1] == pytest.approx(wanted[1], abs=1e-4)
            assert got[2:4] == wanted[2:4]
            if got[2] or got[3]:
                break
            if expert and step % 25 == 0:  # upright is unstable, and only our copy is under control
                theirs.unwrapped.state = ours.unwrapped.batch.state["physics"][0].numpy().copy()
        assert got[2] or got[3]


@pytest.mark.parametrize(("make", "limits"), [(CartPole, [0.05] * 4), (Pendulum, [math.pi, 1.0])])
def test_starts_are_uniform_and_independent(make, limits):
    env = make(20_000)
    env.reset()
    starts = env.state["physics"].numpy() / limits
    assert np.abs(starts).max() <= 1
    assert all(stats.kstest(column, "uniform", (-1, 2)).pvalue > 1e-3 for column in starts.T)
    assert np.abs(np.corrcoef(starts.T) - np.eye(len(limits))).max() < 0.03


def test_kernels_equal_their_torch_forms(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    physics = torch.randn(500, 4, generator=generator, dtype=torch.float64) * torch.tensor([2, 2, 0.2, 2])
    pushes = torch.randint(2, (500,), generator=generator)
    state, outcome = CartPole(500).transition({"physics": physics}, pushes, pushes)
    torch.testing.assert_close(
        (state["physics"], outcome.terminated), cartpole.advance(physics, pushes), rtol=0, atol=1e-12
    )
    assert 0 < outcome.terminated.sum() < 500
    starts = CartPole(500).initial(torch.arange(500), None)
    monkeypatch.setattr(cartpole, "on_host", lambda _: False)
    torch.testing.assert_close(starts, CartPole(500).initial(torch.arange(500), None))

    physics, torques = physics[:, :2] * 4, torch.randn(500, 1, generator=generator) * 2
    state, outcome = Pendulum(500).transition({"physics": physics}, torques, pushes)
    torch.testing.assert_close((state["physics"], outcome.reward), pendulum.advance(physics, torques, 10.0))
    seen = Pendulum(500).observe(state)
    monkeypatch.setattr(pendulum, "on_host", lambda _: False)
    torch.testing.assert_close(seen, Pendulum(500).observe(state))


def test_cartpole_expert_never_drops_the_pole():
    env = CartPole(256)
    env.reset()
    assert not any(env.step(env.expert_action()).terminated.any() for _ in range(500))


def test_pendulum_expert_ends_upright_from_every_start():
    env = Pendulum(256)
    env.autoreset = False
    env.reset()
    returns = sum(env.step(env.expert_action()).reward for _ in range(200))
    assert returns.mean() > -170
    assert env.observe(env.state)[:, 0].min() > 0.999


@pytest.mark.parametrize(("make", "physics", "side"), [(CartPole, [1.0, 0, 0.2, 0], 1), (Pendulum, [1.0, 0], -1)])
def test_render_draws_the_state_of_the_row(make, physics, side):
    env = make(2)
    env.reset()
    env.state["physics"] = torch.tensor([physics, [-value for value in physics]], dtype=torch.float64)
    for row, sign in enumerate([side, -side]):
        frame = env.render(row)
        _, columns = np.nonzero((frame == (0xD0, 0x8C, 0x45)).all(-1))
        assert sign * (columns.mean() - frame.shape[1] / 2) > 50


@both
def test_unknown_names_are_refused(make):
    env = make()
    env.reset()
    with pytest.raises(InputError, match="no render mode 'ansi'"):
        env.render(mode="ansi")
    with pytest.raises(InputError, match="unknown expert 'oracle'"):
        env.expert_action("oracle")

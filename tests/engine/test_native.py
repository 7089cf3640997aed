import random

import numpy as np
import pytest
import torch
from steps import assert_same, snapshot
from toy_envs import LAST_CELL, Corridor, Relay

from rollhouse.engine import native
from rollhouse.errors import InputError

both = pytest.mark.parametrize("make", [Corridor, Relay])


def play(env, steps):
    return [snapshot(env.step(env.expert_action())) for _ in range(steps)]


def started(make, *args, **kwargs):
    env = make(*args, **kwargs)
    env.reset()
    return env


@both
def test_episodes_do_not_depend_on_the_batch(make):
    for wide, alone in zip(play(started(make, 6, seed=10), 30), play(started(make, 1, seed=14), 30), strict=True):
        assert_same(wide, alone, 4, 0)


@both
@pytest.mark.parametrize("pausing", [False, True])
def test_the_fixed_shape_form_equals_the_host_form(make, pausing, monkeypatch):
    def run():
        env, views = started(make, 5), []
        for turn in range(25):
            step = env.step(env.expert_action(), torch.arange(5) != turn % 7 if pausing else None)
            finals = step.final_obs if isinstance(step.final_obs, dict) else {"": step.final_obs}
            views.append(snapshot(step) | {f"final.{key}": value[step.done] for key, value in finals.items()})
        return views

    on_the_host = run()
    monkeypatch.setattr(native, "on_host", lambda tensor: False)
    torch.testing.assert_close(run(), on_the_host)


@both
def test_steps_on_meta(make):
    env = started(make, 4, "meta")
    step = env.step(env.expert_action(), torch.ones(4, dtype=torch.bool, device="meta"))
    assert step.reward.is_meta and step.final_obs is not None


def test_autoreset_shows_the_new_episode_and_keeps_the_last_view():
    env, ended = started(Corridor, 16), 0
    for _ in range(12):
        step = env.step(env.expert_action())
        goal = (step.extras["task"] == 1) * LAST_CELL
        assert torch.equal(step.final_obs["cell"][step.terminated], goal[step.terminated])
        assert torch.equal(step.final_obs["rgb"][step.terminated], env.frames[goal[step.terminated]])
        assert ((step.obs["cell"][step.done] >= 2) & (step.obs["cell"][step.done] <= 4)).all()
        ended += int(step.terminated.sum())
    assert ended > 16


def test_successive_episodes_differ():
    env = Corridor()
    assert len({(int(step.extras["task"]), int(step.obs["cell"])) for step in (env.reset() for _ in range(80))}) == 9


def test_the_limit_truncates_unless_the_episode_terminates():
    env = started(Corridor, 64, max_episode_steps=3)
    env.autoreset = False
    *before, last = play(env, 3)
    assert not any(step["truncated"].any() for step in before)
    assert torch.equal(last["truncated"], ~last["terminated"]) and 0 < last["truncated"].sum() < 64


def test_inactive_rows_stand_still_and_their_clock_stops():
    env, active = Corridor(2), torch.tensor([True, False])
    first = snapshot(env.reset())
    for _ in range(20):
        assert_same(snapshot(env.step(torch.tensor([1, 99]), active)), first, 1)
    assert [bool(env.step(torch.tensor([1, 1])).truncated[1]) for _ in range(7)] == [False] * 6 + [True]


def test_reset_by_mask_takes_seeds_and_tasks_per_row():
    env = started(Corridor, 3)
    before = play(env, 1)[0]
    step = env.reset(
        seed=torch.tensor([5, -1, 5]), mask=torch.tensor([True, False, True]), task=torch.tensor([2, 0, -1])
    )
    assert_same(snapshot(step), snapshot(Corridor(seed=5).reset(task=torch.tensor([2]))), 0)
    assert_same(snapshot(step), snapshot(Corridor(seed=5).reset()), 2, 0)
    assert torch.equal(step.obs["rgb"][1], before["obs.rgb"][1]) and step.extras["task"][0] == 2


@both
def test_state_dict_continues_in_a_new_env(make):
    env = started(make, 4, seed=1)
    play(env, 3)
    state, other = env.state_dict(), make(4, seed=99)
    wanted = play(env, 20)
    assert other.load_state_dict(state) is None
    torch.testing.assert_close(play(other, 20), wanted, rtol=0, atol=0)


@both
def test_no_global_generator_is_touched(make):
    def generators():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    before = generators()
    play(started(make, 4), 20)
    assert generators() == before


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Corridor(0), "at least 1"),
        (lambda: Corridor(seed=-1), "must not be negative"),
        (lambda: Corridor(max_episode_steps=0), "whole number from 1"),
        (lambda: Corridor().step(torch.tensor([0])), "call reset"),
        (lambda: Corridor().reset(mask=torch.tensor([True])), "first reset"),
        (lambda: Corridor().reset(task=torch.tensor([3])), "no task 3"),
        (lambda: Relay().reset(task=torch.tensor([0])), "no task set"),
        (lambda: Corridor(2).reset(seed=torch.tensor([1])), r"should have \(2,\)"),
        (lambda: started(Corridor, 2).step(torch.tensor([[0], [0]])), r"should have \(2,\)"),
        (lambda: started(Corridor).step(torch.tensor([3])), "action 3 is outside"),
        (lambda: started(Corridor).step(torch.tensor([0.5])), "must be integers"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(InputError, match=message):
        misuse()

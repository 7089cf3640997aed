import os
import sys
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from steps import snapshot

import rollhouse
from rollhouse.envs.external.graphics import headless_backend
from rollhouse.errors import InputError


def needs(package):
    return pytest.mark.skipif(find_spec(package) is None, reason=f"{package} is not installed")


needs_graphics = pytest.mark.skipif(
    sys.platform == "linux" and not os.environ.get("DISPLAY") and headless_backend() is None,
    reason="neither OSMesa nor EGL is installed",
)


def play(env, actions):
    return [snapshot(env.reset())] + [snapshot(env.step(row)) for row in actions]


@needs("mujoco")
def test_mujoco_is_the_same_in_workers_and_in_process():
    actions = torch.rand(40, 3, 6, generator=torch.Generator().manual_seed(0)) * 2 - 1
    with (
        rollhouse.make("Walker2d-v5", 3, "cpu", workers=0) as here,
        rollhouse.make("Walker2d-v5", 3, "cpu", 0, 2) as there,
    ):
        steps = play(here, actions)
        torch.testing.assert_close(steps, play(there, actions), rtol=0, atol=0)
    assert any(step["terminated"].any() for step in steps)


@needs("mujoco")
@needs_graphics
def test_each_mujoco_env_is_drawn_as_itself():
    with rollhouse.make("Reacher-v5", 2, "cpu", workers=1, width=64, height=48) as env:
        env.reset()
        first, second, again = env.render(0), env.render(1), env.render(0)
    assert first.shape == (48, 64, 3) and (first == again).all() and (first != second).any()


@needs("nle")
class TestNetHack:
    @pytest.mark.parametrize(
        ("env_id", "kwargs", "steps"),
        [
            ("NetHackScore-v0", {"character": "tou-hum-neu-mal", "penalty_time": -0.5}, 1500),
            ("NetHackScore-v0", {"allow_all_modes": True, "max_episode_steps": 90}, 300),
            ("NetHackEat-v0", {"max_episode_steps": 90}, 300),
        ],
    )
    def test_the_short_cuts_change_nothing(self, env_id, kwargs, steps):
        import nle  # noqa: F401

        def wrapped():  # a wrapper rules out the short cuts
            return gym.Wrapper(gym.envs.registration.load_env_creator(gym.spec(env_id).entry_point)(**settings))

        settings, ends, rewards = kwargs | {"fix_moon_phase": True}, 0, set()
        with (
            rollhouse.make(env_id, 2, "cpu", 1, 0, **kwargs) as quick,
            rollhouse.make(wrapped, 2, "cpu", 1, 0) as plain,
        ):
            quick.reset()
            plain.reset()
            for actions in torch.randint(23, (steps, 2), generator=torch.Generator().manual_seed(0)):
                ours, theirs = quick.step(actions), plain.step(actions)
                flat = snapshot(ours)
                assert [name for name, value in snapshot(theirs).items() if not torch.equal(value, flat[name])] == []
                assert torch.equal(ours.final_obs["tty_chars"], theirs.final_obs["tty_chars"])
                ends, rewards = (
                    ends + (ours.truncated if steps < 1000 else ours.terminated).sum(),
                    rewards | {*ours.reward.tolist()},
                )
        assert ends >= 2 and (max(rewards) > 0 or steps < 1000)

    def test_workers_play_the_same_games(self):
        actions = torch.randint(23, (30, 3), generator=torch.Generator().manual_seed(0))
        runs = []
        for workers in (0, 2):
            with rollhouse.make("NetHackScore-v0", 3, "cpu", workers=workers, max_episode_steps=20) as env:
                runs.append(play(env, actions))
        torch.testing.assert_close(*runs, rtol=0, atol=0)

    def test_seeds_reach_every_episode_and_the_limit_truncates(self):
        with rollhouse.make("NetHackScore-v0", 2, "cpu", workers=0, max_episode_steps=3) as env:
            steps = play(env, torch.ones(6, 2, dtype=torch.int64))
            assert [bool(step["truncated"].all()) for step in steps[1:]] == [False, False, True] * 2
            assert not any(step["terminated"].any() for step in steps)
            starts = torch.cat([steps[index]["obs.glyphs"] for index in (0, 3, 6)])
            assert len(starts.unique(dim=0)) == 6
            assert "@" in env.render(0, "ansi")
            rollhouse.check(env)

    @pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
    def test_the_games_share_their_code(self):
        with rollhouse.make("NetHackScore-v0", 3, "cpu", workers=0) as env:
            env.reset()
            maps = Path("/proc/self/maps").read_text().splitlines()
            assert sum("r-xp" in line and line.endswith("libnethack.so") for line in maps) >= 3

    def test_the_challenge_says_that_it_cannot_be_seeded(self):
        with pytest.raises(InputError, match=r"cannot be seeded.*NetHackScore-v0"):
            rollhouse.make("NetHackChallenge-v0", device="cpu")


@needs("safety_gymnasium")
class TestSafetyGymnasium:
    def test_costs_arrive_and_the_patches_stay_in_the_worker(self):
        with rollhouse.make("SafetyPointCircle1-v0", 2, "cpu", max_episode_steps=150) as env:
            steps = play(env, torch.tensor([1.0, 0.0]).expand(150, 2, 2))
        assert steps[-1]["truncated"].all() and not steps[-2]["truncated"].any()
        assert sum(step["cost"].sum() for step in steps) > 0
        assert all(torch.equal(step["cost"], step["extras.cost_sum"]) for step in steps)
        assert "safety_gymnasium" not in sys.modules

    @pytest.mark.parametrize(
        "env_id",
        [
            "SafetyPointGoal1-v0",
            "SafetyHopperVelocity-v1",
            *(
                pytest.param(f"Safety{name}-v0", marks=pytest.mark.slow)
                for name in (
                    "CarButton1",
                    "AntPush1",
                    "DoggoGoal0",
                    "RacecarRun0",
                    "PointFadingEasy1",
                    "CarGoal2Gymnasium",
                )
            ),
        ],
    )
    def test_the_contract_holds(self, env_id):
        with rollhouse.make(env_id, 2, "cpu", workers=1, max_episode_steps=4) as env:
            assert env.reset().cost is not None
            rollhouse.check(env)

    @needs_graphics
    @pytest.mark.slow
    def test_each_env_sees_its_own_pixels(self):
        with rollhouse.make("SafetyCarGoal1Vision-v0", 2, "cpu", workers=1, resolution=32, width=48, height=40) as env:
            frames = env.reset().obs["vision"].clone()
            assert env.render(1).shape == (40, 48, 3)
            swapped = env.reset(seed=torch.tensor([1, 0])).obs["vision"]
            assert frames.shape == (2, 32, 32, 3) and frames.float().std() > 20
            assert torch.equal(frames.flip(0), swapped) and not torch.equal(frames, swapped)

    @pytest.mark.parametrize(
        ("env_id", "kwargs", "cause"),
        [
            ("SafetyPointGoal-v0", {}, r"did you mean 'SafetyPointGoal\d-v0'"),
            ("SafetyPointRace1-v0", {}, "without the Race tasks' assets"),
            ("SafetyPointGoal1-v0", {"workers": 0}, "only in workers"),
            ("SafetyPointGoal1Vision-v0", {"resoluton": 64}, "did you mean 'resolution'"),
        ],
    )
    def test_mistakes_are_named(self, env_id, kwargs, cause):
        with pytest.raises(InputError, match=cause):
            rollhouse.make(env_id, device="cpu", **kwargs)


class Box:
    """Old Gym's spaces are recognised by name and attributes, so these stand in for them."""

    low, high, shape, dtype = np.float32([-1]), np.float32([1]), (1,), np.float32


class Dict:
    spaces = {"position": Box()}


class OldEnv:
    observation_space, action_space, metadata = Dict(), Box(), {"render.modes": ["ansi"]}

    def seed(self, seed):
        self.start = seed % 100 / 100

    def reset(self):
        self.steps = 0
        return {"position": np.float32([self.start])}

    def step(self, action):
        assert -1 <= action[0] <= 1
        self.steps += 1
        out_of_time = self.steps == 2 and action[0] < 1
        return (
            {"position": action},
            1.0,
            self.steps == 2,
            {"TimeLimit.truncated": out_of_time, "success": action[0] == 1},
        )

    def render(self, mode="human"):
        return mode


def test_the_old_gym_api():
    env = rollhouse.make(OldEnv, 2, "cpu", seed=50)
    steps = play(env, torch.tensor([[0.0], [7.0]]).expand(2, 2, 1))
    assert steps[0]["obs.position"].flatten().tolist() == pytest.approx([0.5, 0.51])
    assert [steps[2][name].tolist() for name in ("truncated", "terminated", "success")] == [[1, 0], [0, 1], [0, 1]]
    assert env.render(0, "ansi") == "ansi"
    rollhouse.check(env)

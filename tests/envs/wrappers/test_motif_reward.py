from dataclasses import replace

import gymnasium as gym
import pytest
import torch
from scripted_judges import corridor_reward, digit_reward

import rollhouse
from rollhouse.engine.text import Utf8Text
from rollhouse.envs.wrappers import MotifReward, motif, wrap
from rollhouse.errors import InputError

FIRST = 0.286039  # what the caption "7" pays at first


class Speaker(gym.Env):
    """The action is said aloud, in the info or in the observation. 9 ends the episode, saying 7."""

    action_space = gym.spaces.Discrete(10)

    def __init__(self, observed="", pay=0.0, say=str):
        self.observed, self.pay, self.say = observed, pay, say
        self.observation_space = gym.spaces.Dict({observed or "other": Utf8Text(4)})

    def reset(self, *, seed=None, options=None):
        return {self.observed or "other": "2"}, {}

    def step(self, action):
        said = self.say(7 if action == 9 else action)
        obs, info = ({self.observed: said}, {}) if self.observed else ({"other": ""}, {"caption": said})
        return obs, self.pay, action == 9, False, info


def speakers(count=1, **kwargs):
    return rollhouse.make(Speaker, count, "cpu", workers=0, **kwargs)


def rewards(env, actions):
    return [env.step(torch.tensor([action])).reward.item() for action in actions]


@pytest.mark.parametrize(("observed", "terms"), [("", {}), ("message", {}), ("said", {"caption_key": "said"})])
@pytest.mark.parametrize("keep_final", [True, False])
def test_repeats_pay_less_until_the_episode_ends_and_its_last_caption_pays(observed, terms, keep_final):
    env = MotifReward(speakers(observed=observed), digit_reward(), **terms)
    env.keep_final = keep_final
    assert env.reset().reward.item() == 0
    expected = [FIRST, 0, 0, 0.0476731, 0.035755, 0.010594, FIRST]
    assert rewards(env, [7, 0, 1, 2, 7, 9, 7]) == pytest.approx(expected, abs=1e-6)
    assert env.keep_final == keep_final
    env.reset()
    assert sum(rewards(env, [7] * 300)) / FIRST == pytest.approx(1.202057, abs=2e-5)


@pytest.mark.parametrize(
    ("pay", "weight", "clip", "total"),
    [(20, 0.1, 0, 0.2), (50, 10, 0, 50), (-900, 0.1, 0, -9), (-900, 0.1, 10, -1), (20, 0, 0, 0)],
)
def test_the_task_reward_is_scaled_clipped_and_weighted(pay, weight, clip, total):
    env = MotifReward(speakers(pay=pay), digit_reward(), task_weight=weight, task_clip=clip)
    env.reset()
    step = env.step(torch.tensor([7]))
    assert step.reward.item() == pytest.approx(total + FIRST, abs=1e-5)
    assert (step.extras["task_reward"].item(), step.extras["intrinsic_reward"].item()) == pytest.approx((pay, 2.860388))


def test_each_env_counts_for_itself_and_only_while_active():
    env = MotifReward(speakers(3, observed="caption"), digit_reward())
    env.reset()
    sevens = torch.full((3,), 7)
    env.step(sevens)
    assert env.step(sevens, torch.tensor([True, False, False])).reward.tolist() == pytest.approx(
        [FIRST / 8, 0, 0], 1e-5
    )
    env.reset(mask=torch.tensor([False, False, True]))
    assert env.step(sevens).reward.tolist() == pytest.approx([FIRST / 27, FIRST / 8, FIRST], 1e-5)


def test_a_full_table_forgets_the_earliest_caption(monkeypatch):
    monkeypatch.setattr(motif, "MAX_COUNTED", 2)
    env = MotifReward(speakers(), digit_reward())
    env.reset()
    assert rewards(env, [7, 2, 0, 7, 3, 7])[3::2] == pytest.approx([FIRST / 8, FIRST], 1e-5)


def test_a_team_shares_the_reward():
    class Captioned(rollhouse.Wrapper):
        def transform(self, step):
            return replace(step, extras={"caption": torch.full((2, 1), ord("7"), dtype=torch.uint8)})

    env = MotifReward(Captioned(rollhouse.make("toy_envs:Relay", 2, "cpu")), digit_reward(), task_weight=0)
    shape = env.reset().reward.shape
    torch.testing.assert_close(env.step(torch.zeros(*shape, 2)).reward, torch.full(shape, FIRST))


@pytest.mark.parametrize(
    ("argument", "problem"),
    [
        ("{}", "has no captions"),
        ("{},caption_key=words", "unknown caption key"),
        ("{},quantile=2", "at most 1"),
        ("{},task_weight=lots", "must be a number"),
        ("{},task_wieght=1", "did you mean 'task_weight'"),
        ("{}/nothing", "neither a reward model"),
    ],
)
def test_mistakes_are_named(argument, problem):
    with pytest.raises(InputError, match=problem):
        wrap(rollhouse.make("rollhouse/CartPole-v1", 2, "cpu"), ["motif:" + argument.format(corridor_reward())]).reset()


def test_an_outside_envs_caption_is_cut_to_fit_and_is_empty_unless_it_is_text():
    env = speakers(say=lambda action: "a" + "é" * 200 * int(action))
    env.reset()
    assert [int(env.step(torch.tensor([n])).extras["caption"].count_nonzero()) for n in (1, 0)] == [255, 1]
    env = speakers(say=float)
    env.reset()
    assert not env.step(torch.tensor([1])).extras["caption"].any()

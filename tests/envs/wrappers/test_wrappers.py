import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy_envs import Corridor, Relay

import rollhouse
from rollhouse.engine.text import decode_text
from rollhouse.envs.classic.cartpole import CartPole
from rollhouse.envs.wrappers import wrap
from rollhouse.errors import InputError


def test_a_repeating_team_meets_the_contract():
    env = wrap(Relay(3), ["action-repeat:2"])
    env.capturable = False
    rollhouse.check(env)


@pytest.mark.parametrize(("spec", "blank"), [("blank", "rgb"), ("blank:order", "order")])
def test_blank_hides_only_its_key_in_the_final_view_too(spec, blank):
    env, plain = wrap(Corridor(4), [spec]), Corridor(4)
    assert not env.reset().obs[blank].any() and plain.reset().obs[blank].any()
    for _ in range(7):
        step, wanted = env.step(torch.ones(4, dtype=torch.int64)), plain.step(torch.ones(4, dtype=torch.int64))
    assert step.done.all() and torch.equal(step.cost, wanted.cost)
    for got, view in [(step.obs, wanted.obs), (step.final_obs, wanted.final_obs)]:
        torch.testing.assert_close(got, view | {blank: torch.zeros_like(view[blank])})


def test_text_as_bytes_gives_the_utf8_of_the_text():
    env = wrap(Corridor(), ["text-as-bytes"])
    assert env.observation_space["order"] == spaces.Box(0, 255, (32,), np.uint8)
    assert decode_text(env.reset(task=torch.tensor([2])).obs["order"][0].numpy()) == "左へ"


def test_action_repeat_sums_and_stops_at_the_end_of_the_episode():
    env, singles = wrap(Corridor(5), ["action-repeat:3"]), [Corridor(seed=row) for row in range(5)]
    for one in (env, *singles):
        one.reset()
    assert (env.max_episode_steps, env.action_repeat) == (3, 3)
    ends = set()
    for actions in torch.randint(3, (25, 5), generator=torch.Generator().manual_seed(0)):
        step = env.step(actions)
        for row, single in enumerate(singles):
            taken = [single.step(actions[row : row + 1])]
            while len(taken) < 3 and not taken[-1].done:
                taken.append(single.step(actions[row : row + 1]))
            last = taken[-1]
            assert step.reward[row] == sum(one.reward for one in taken)
            assert step.cost[row] == sum(one.cost for one in taken)
            assert (step.terminated[row], step.truncated[row]) == (last.terminated, last.truncated)
            assert (step.success[row], step.extras["task"][row]) == (last.success, last.extras["task"])
            assert torch.equal(step.obs["rgb"][row], last.obs["rgb"][0])
            if last.done:
                assert torch.equal(step.final_obs["rgb"][row], last.final_obs["rgb"][0])
                ends.add(len(taken))
    assert ends == {1, 2, 3}


def test_a_users_wrapper_gets_the_rest_of_the_spec(tmp_path, monkeypatch):
    source = (
        "import rollhouse\ndef tag(env, text):\n    env = rollhouse.Wrapper(env)\n    env.tag = text\n    return env\n"
    )
    (tmp_path / "my_tags.py").write_text(source + "def lost(env): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert wrap(CartPole(), ["my_tags:tag:a:b"]).tag == "a:b"
    with pytest.raises(InputError, match="gave a NoneType"):
        wrap(CartPole(), ["my_tags:lost"])


@pytest.mark.parametrize(
    ("make", "spec", "message"),
    [
        (Corridor, "blanc", "did you mean 'blank'"),
        (Corridor, "blanc:rgb", "did you mean 'blank'.*cannot import 'blanc'"),
        (Corridor, "blank:rbg", "unknown observation key 'rbg'"),
        (CartPole, "blank", "no image to blank"),
        (Corridor, "action-repeat", "missing a required argument"),
        (Corridor, "action-repeat:0", "whole number from 1"),
        (Corridor, "text-as-bytes:1", "too many positional arguments"),
    ],
)
def test_bad_specs_are_named(make, spec, message):
    with pytest.raises(InputError, match=message):
        wrap(make(), [spec])

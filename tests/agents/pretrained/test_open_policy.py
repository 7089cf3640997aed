"""What the shipped open policy does with typed words, in a scene whose own task is another."""

import json

import gymnasium as gym
import pytest

import rollhouse

SCENE = [("apple", "sofa"), ("lemon", "sink"), ("lemon", "tv_stand"), ("cup", "sink"), ("pear", "brown_table")]


@pytest.fixture(scope="module")
def policy():
    return rollhouse.load("pretrained:rearrange-open")


@pytest.mark.parametrize("require_stop", [False, True])
@pytest.mark.parametrize(
    ("words", "handled"),
    [
        ("Put the apple in the fridge", ["pick apple", "place fridge"]),
        ("put two lemons on the counter", ["pick lemon", "place right_counter"] * 2),
        ("put 2 aples on teh chiar", ["pick apple", "place chair"]),  # there is only one
        ("put the cup in the sink", []),
        ("take the cup off the sofa", []),
        ("close the fridge", []),
    ],
)
def test_it_does_what_is_needed_and_then_rests(policy, words, handled, require_stop, tmp_path):
    objects = [{"category": category, "at": at} for category, at in SCENE]
    task = {"id": "a", "instruction": words, "objects": objects, "goal": {"holding": "pear"}, "apartment": 1000}
    (tmp_path / "task.jsonl").write_text(json.dumps(task))
    env = gym.make("LangRearrange-v0", tasks=tmp_path / "task.jsonl", require_stop=require_stop)
    policy.check(env)
    policy.reset()
    obs, done = env.reset(seed=0)[0], []
    while len(done) < 30 and "stop" not in done:
        obs = env.step(action := policy.act(obs))[0]
        done.append(env.unwrapped.action_names[action])
    assert [name for name in done if name.startswith(("pick", "place"))] == handled
    assert done[-1] == ("stop" if require_stop else done[-2])
    assert handled or not any(name.startswith("open") for name in done)

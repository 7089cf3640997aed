import io
import json
import re

import pytest
import torch
from PIL import Image
from rearrange_tools import task, write

import rollhouse
from rollhouse.cli import main
from rollhouse.cli.play_policy import Instructed, PolicyGame
from rollhouse.cli.play_screen import Screen
from rollhouse.engine.text import decode_text

OWN = "navigate sink; navigate fridge; open fridge"


class Literal:
    """Takes its instruction as a list of actions, and repeats the last."""

    def __init__(self, names):
        self.names = names

    def reset(self):
        self.steps = 0

    def act(self, step):
        actions = decode_text(step.obs["instruction"][0].numpy()).split("; ")
        action, self.steps = actions[min(self.steps, len(actions) - 1)], self.steps + 1
        if action == "Ctrl-C":
            raise KeyboardInterrupt
        return torch.tensor([self.names.index(action)])


@pytest.fixture
def tasks(tmp_path):
    return str(write(tmp_path, task({"open": "fridge"}, "pear sink", instruction=OWN, apartment=3)))


@pytest.fixture
def show(tasks, monkeypatch, capsys):
    def run(*typed, **rules):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(typed) + "\n"))
        env = Instructed(rollhouse.make("LangRearrange-v0", device="cpu", tasks=tasks, rgb=False, **rules))
        PolicyGame(env, Literal(env.action_names), Screen(env, 0, None), 0, None).run()
        return capsys.readouterr().out.split("> ")[1:-1]

    return run


def test_instructions_follow_one_another_in_one_apartment(show):
    first, second, back = show("navigate sink; pick pear", "navigate sofa; place sofa; navigate sofa", "back")
    assert re.findall(r"Step (\d)", first) == list("12345")
    assert "got nowhere for 3 steps. Nothing checked" in first
    assert OWN not in first
    assert "Instruction: navigate sink; pick pear" in first
    assert re.search("Holding: pear.*Step 1.*In reach: pear", second, re.DOTALL)
    assert f"Instruction: {OWN}\nAt: start" in back


@pytest.mark.parametrize(
    "actions",
    [
        "navigate sink; pick pear; navigate sofa; place sofa; pick pear",
        "navigate fridge; open fridge; close fridge",
        "navigate sink; pick pear; navigate fridge; open fridge; place fridge; close fridge; open fridge",
    ],
)
def test_the_robot_is_halted_before_it_undoes_its_work(show, actions):
    (output,) = show(actions)
    assert output.count("Step ") == actions.count(";") and "undo its own work" in output


def test_enter_runs_the_tasks_own_instruction_from_the_start(show):
    typed, own = show("navigate fridge; open fridge; navigate sofa", "")
    assert "Step 3: navigate sofa" in typed  # the task's goal doesn't end a typed instruction
    assert "Success" not in typed
    assert own.endswith("Success after 3 step(s). Return 15.00.\n")


@pytest.mark.parametrize(
    ("typed", "rules", "steps", "ending"),
    [
        ("navigate sink; stop", {"require_stop": True}, 2, "says that it is done"),
        ("navigate sink; navigate sofa", {"max_episode_steps": 4}, 4, "has used its 4 steps"),
        ("; ".join(["navigate sink", "navigate sofa"] * 4), {}, 5, "got nowhere"),
        ("navigate sink; Ctrl-C", {}, 1, "Halted"),
        ("é" * 2000, {}, 0, "the limit is"),
    ],
    ids=["stop", "limit", "pacing", "interrupt", "too long"],
)
def test_how_an_instruction_ends_and_that_another_can_follow(show, typed, rules, steps, ending):
    for output in show(typed, typed, **rules):
        assert output.count("Step ") == steps
        assert ending in output


def test_the_command_plays_a_run_in_its_own_env(tasks, tmp_path, monkeypatch, capsys):
    kwargs, run = {"tasks": tasks, "resolution": 32, "max_episode_steps": 3}, str(tmp_path / "run")
    rollhouse.train(
        "ppo", env="LangRearrange-v0", env_kwargs=kwargs, steps=64, num_envs=2, eval_episodes=1, vision="", out=run
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("Hol die Birne, bitte \x1b]0;schön\x07\nreset\n\nquit\n"))
    assert main(["play", "--policy", run, "--width", "8", "--out", str(tmp_path / "show.gif")]) == 0
    out = capsys.readouterr().out
    assert re.search(r"▀.*Instruction: Hol die Birne.*Step 3.*Nothing checked.*Return \d", out, re.DOTALL)
    assert "\x1b]" not in out
    assert Image.open(tmp_path / "show.gif").width > 32

    for arguments, problem in [
        ([run, "--env-kwargs", json.dumps({"resolution": 48})], "doesn't fit"),
        (["expert"], "run"),
    ]:
        assert main(["play", "--policy", *arguments]) == 2
        assert problem in capsys.readouterr().err

import io
import json
import re

import pytest
from PIL import Image
from rearrange_tools import moved, on, task, write

from rollhouse.cli import main
from rollhouse.cli.play_screen import half_blocks, parse_action
from rollhouse.envs.rearrange.env import LangRearrange
from rollhouse.errors import InputError


@pytest.fixture
def play(tmp_path, monkeypatch, capsys):
    pear = task(moved(on("pear", "sofa")), "pear sink", instruction="Move the \x1b]0;pear\x07.", apartment=3)
    kwargs = json.dumps({"tasks": str(write(tmp_path, task({"open": "fridge"}), pear)), "rgb": False})

    def run(typed, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        default = [] if "--env" in arguments else ["--env-kwargs", kwargs, "--task", "1"]
        return main(["play", *default, *arguments]), *capsys.readouterr()

    return run


def test_an_episode_is_played_shown_and_saved(play, tmp_path):
    typed = "hint\npick pear\nGo to the sink\ndance\n\ntake pear\n12\nput it on the sofa\n12\n"
    status, out, _ = play(typed, "--width", "20", "--out", str(tmp_path / "game.gif"))
    assert status == 0
    expected = ["would: navigate sink", "pick pear is not possible", "In reach: pear", "'dance' is not an action"]
    assert re.search(".*".join([*expected, "Holding: pear", "Success. Return 15.00", "is over"]), out, re.DOTALL)
    assert out.count("▀") == 6 * 20 * 10
    assert "\x1b]" not in out and "\x07" not in out
    assert Image.open(tmp_path / "game.gif").n_frames == 5  # the invalid action repeats a frame


def test_help_reset_and_quit(play):
    status, out, _ = play("help\n9\nreset\nquit\n9\n", "--width", "0")
    assert status == 0 and "69:close bottom_drawer" in out and "▀" not in out
    assert re.findall(r"At: (\w+)", out) == ["start", "sink", "start"]


def test_an_env_with_continuous_actions(play):
    status, out, _ = play("1.5\n7\nleft\n", "--env", "rollhouse/Pendulum-v1", "--width", "0")
    assert status == 0 and "Step 1: 1.5." in out and out.count("is not an action") == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--task", "2"], "there is no task 2"),
        (["--task", "-1"], "--task must be"),
        (["--out", "game.txt"], "ends in .gif"),
        (["--out", f"{__file__}/game.gif"], "not a folder"),
    ],
)
def test_mistakes(play, arguments, cause):
    status, _, err = play("", *arguments)
    assert status == 2 and cause in err


def test_action_names_are_forgiving():
    env = LangRearrange(split="context", rgb=False)
    spellings = {
        "navigate tv_stand": ["Navigate TV Stand", "nav tv", "go to the tv-stand", "8", "navigate(tv_stand)"],
        "navigate fridge": ["go fridge"],
        "pick rubiks_cube": ["pick up the Rubik's cube", "rubik"],
        "close fridge": ["shut the fridge"],
    }
    for name, typed in spellings.items():
        assert {env.action_names[parse_action(each, env)] for each in typed} == {name}
    assert [int(parse_action(name, env)) for name in env.action_names] == list(range(70))
    for typed, cause in [
        ("sofa", "navigate sofa, place sofa"),
        ("pick bananna", "'pick banana'"),
        ("70", "not an"),
        ("1.5", "not an"),
    ]:
        with pytest.raises(InputError, match=cause):
            parse_action(typed, env)


def test_a_character_shows_two_pixels():
    frame = Image.frombytes("RGB", (1, 2), bytes([1, 2, 3, 4, 5, 6]))
    assert half_blocks(frame, 1) == "\x1b[38;2;1;2;3;48;2;4;5;6m▀\x1b[0m"

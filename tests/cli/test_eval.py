import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import own_policies
import pytest
import torch

import rollhouse
from rollhouse.api.evaluation import prepare
from rollhouse.cli import main

CARTPOLE, PENDULUM = "rollhouse/CartPole-v1", "rollhouse/Pendulum-v1"
CORRIDOR, RELAY = "toy_envs:Corridor", "toy_envs:Relay"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("eval") / "run"
    arguments = ["--env", CARTPOLE, "--env-kwargs", '{"max_episode_steps": 5}', "--steps", "64", "--num-envs", "2"]
    assert main(["train", "ppo", *arguments, "--eval-episodes", "1", "--out", str(out)]) == 0
    return str(out)


@pytest.fixture
def score(capfd):
    def evaluate(*arguments):
        capfd.readouterr()
        status, output = main(["eval", *map(str, arguments), "--json"]), capfd.readouterr()
        assert status == 0, output.err
        return json.loads(output.out)

    own_policies.calls.clear()
    return evaluate


@pytest.fixture
def refusal(capfd):
    def evaluate(*arguments):
        capfd.readouterr()
        status, output = main(["eval", *map(str, arguments)]), capfd.readouterr()
        assert (status, output.out) == (2, "")
        return output.err.partition("error: ")[2]

    return evaluate


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("spelling", [None, CARTPOLE, f"rollhouse:{CARTPOLE}", "rollhouse/CartPole"])
def test_a_run_keeps_its_env_arguments_under_any_spelling(run, score, spelling):
    result = score(run, *(["--env", spelling] if spelling else []))
    assert result == {"episodes": 100, "return_mean": 5, "return_ci": [5, 5], "length_mean": 5}


def test_arguments_override_the_runs_and_another_env_starts_from_its_own(run, score):
    assert score(run, "--env-kwargs", '{"max_episode_steps": 3}', "--episodes", 1)["return_mean"] == 3
    assert score(run, "--env", "CartPole-v1", "--episodes", 2)["return_mean"] > 5


def test_a_run_acts_greedily_as_its_loaded_policy_does(run, score, tmp_path):
    arguments = [run, "--env", "CartPole-v1", "--episodes", 3]
    greedy = score(*arguments, "--episodes-out", tmp_path / "episodes.jsonl")
    env, policy = gym.make("CartPole-v1"), rollhouse.load(run)
    for episode in lines(tmp_path / "episodes.jsonl"):
        obs, steps, over = env.reset(seed=episode["seed"])[0], 0, False
        policy.reset()
        while not over:
            obs, _, terminated, truncated, _ = env.step(policy.act(obs))
            steps, over = steps + 1, terminated or truncated
        assert episode["length"] == episode["return"] == steps
    assert score(*arguments, "--sample") == score(*arguments, "--sample") != greedy


def test_a_finite_task_set_runs_once_in_order_with_a_line_each(score, tmp_path):
    result = score("expert", "--env", CORRIDOR, "--episodes-out", tmp_path / "out.jsonl")
    episodes = lines(tmp_path / "out.jsonl")
    assert [(line["task"], line["split"]) for line in episodes] == [(0, "english"), (1, "german"), (2, "japanese")]
    assert episodes[0].keys() == {"version", "index", "seed", "return", "length", "success", "cost", "task", "split"}
    assert result["return_mean"] == pytest.approx(np.mean([line["return"] for line in episodes]))
    keys = {"episodes", "return_mean", "return_ci", "length_mean", "success_rate", "success_ci", "cost_mean", "cost_ci"}
    assert result.keys() == keys | {"splits"}
    assert [part.keys() for part in result["splits"].values()] == [keys] * 3


def test_the_table_has_a_row_per_split(capfd):
    assert main(["eval", "expert", "--env", CORRIDOR]) == 0
    rows = [line.split()[:2] for line in capfd.readouterr().out.splitlines()]
    assert rows == [["split", "episodes"], ["english", "1"], ["german", "1"], ["japanese", "1"], ["all", "3"]]


def test_tasks_override_a_runs_split(score, tmp_path):
    task = {"id": "t", "split": "mine", "instruction": "Go to the sofa.", "objects": [], "goal": {"robot_at": "sofa"}}
    (tmp_path / "mine.jsonl").write_text(json.dumps(task))
    kwargs = {"split": "validation/new_scenes", "rgb": False, "symbolic": True}
    settings = {"env_kwargs": kwargs, "steps": 64, "num_envs": 2, "eval_episodes": 1, "vision": ""}
    rollhouse.train("ppo", env="LangRearrange-v0", out=tmp_path / "run", **settings)
    result = score(tmp_path / "run", "--env-kwargs", json.dumps({"tasks": str(tmp_path / "mine.jsonl")}))
    assert (result["episodes"], list(result["splits"])) == (1, ["mine"])


@pytest.mark.parametrize("env", [CARTPOLE, "CartPole-v1"])
def test_a_function_beats_random_play(score, env):
    arguments = ["--env", env, "--env-kwargs", '{"max_episode_steps": 60}', "--episodes", 3]
    assert score("own_policies:balance", *arguments)["return_mean"] == 60 > score("random", *arguments)["return_mean"]


def test_a_class_gets_its_arguments_resets_text_and_masks_and_may_name_actions(score):
    assert score("own_policies:Walker", "--env", CORRIDOR) == score("expert", "--env", CORRIDOR)
    assert own_policies.calls.count("reset") == 3
    obs, mask = own_policies.calls[1]
    assert (obs["order"], mask.dtype, mask.shape) == ("go left", np.int8, (3,))
    misled = score("own_policies:Walker", "--env", CORRIDOR, "--policy-kwargs", '{"word": "left"}')
    assert misled["splits"]["english"]["success_rate"] == 0


def test_a_team_gets_dicts_of_its_living_agents_in_their_own_spaces(score):
    score("own_policies:relay", "--env", RELAY, "--episodes", 2)
    (obs, masks), (later, _) = own_policies.calls[:2]
    assert {name: seen.shape for name, seen in obs.items()} == {"scout": (2,), "driver": (3,), "anchor": (3,)}
    assert (masks["scout"].shape, masks["driver"], masks["anchor"].shape) == ((3,), None, (2,))
    assert (later["driver"][1], later["anchor"][1]) == (0.5, 1)
    assert "scout" not in own_policies.calls[-1][0]


def test_a_pettingzoo_team_can_be_scored(score, monkeypatch):
    monkeypatch.setattr(own_policies, "answer", {f"agent_{index}": 1 for index in range(3)})
    result = score("own_policies:fixed", "--env", "pettingzoo:mpe2.simple_spread_v4", "--episodes", 1)
    assert result["length_mean"] == 25
    assert result["return_mean"] < 0


@pytest.mark.parametrize("answer", [0.5, [0.5], np.array([0.5]), torch.tensor([0.5], requires_grad=True)])
def test_an_action_may_come_in_any_container(answer, monkeypatch):
    monkeypatch.setattr(own_policies, "answer", answer)
    with prepare("own_policies:fixed", PENDULUM, device="cpu") as setup:
        memory = setup.policy.initial_memory(1, setup.env.device)
        assert setup.policy.act(setup.env.reset(), memory, torch.zeros(1), True).action.tolist() == [[0.5]]


@pytest.mark.parametrize(
    ("env", "answer", "problem"),
    [
        *((CARTPOLE, answer, "not an action of Discrete(2)") for answer in (2, 0.7, None, [0, 1], (0, None), {})),
        *((PENDULUM, answer, "not an action of Box") for answer in (None, float("nan"), "1", [1, 2])),
        (CORRIDOR, "rihgt", "did you mean 'right'"),
        (RELAY, 0, "a dict with an action for each of scout, driver, anchor"),
        (RELAY, {"scout": 0}, "a dict with an action for each"),
        (RELAY, {"scout": 2, "driver": [0, 0], "anchor": 0}, "2 for scout"),
    ],
)
def test_what_is_not_an_action_is_refused(refusal, monkeypatch, env, answer, problem):
    monkeypatch.setattr(own_policies, "answer", answer)
    assert problem in refusal("own_policies:fixed", "--env", env)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (
            ["RUN", "--env", PENDULUM],
            "doesn't fit rollhouse/Pendulum-v1: the observation should be a Box of shape (4,)",
        ),
        (["RUN", "--env", "rollhouse/CartPol-v1"], "did you mean"),
        (["RUN", "--episodes", 0], "at least 1"),
        (["RUN", "--env-kwargs", "{split: test}"], "not valid JSON"),
        (["RUN", "--env-kwargs", '{"num_envs": 3}'], "setting of its own"),
        (["RUN", "--policy-kwargs", '{"a": 1}'], "has no settings to override"),
        (["RUN", "--policy-kwargs", '{"seed": 1}'], "a setting of its own"),
        (["random", "--env", CORRIDOR, "--policy-kwargs", '{"a": 1}'], "takes no --policy-kwargs"),
        (["RUN", "--episodes-out", __file__], "exists already"),
        (["RUN", "--episodes-out", Path(__file__) / "out"], "not a folder that can be written to"),
        (["no/such/run"], "no/such/run"),
        (["pretrained:nothing"], "unknown pretrained policy"),
        (["random"], "--env"),
        (["expert", "--env", "CartPole-v1"], "has no expert"),
        (["no_such_module:act", "--env", CARTPOLE], "cannot import"),
        (["policies/mine.py:act", "--env", CARTPOLE], "mine:act"),
        (["own_policies:absent", "--env", CARTPOLE], "has no 'absent'"),
        (["own_policies:calls", "--env", CARTPOLE], "must be a function"),
        (["own_policies:needs_more", "--env", CARTPOLE], "'state'"),
        (["own_policies:Walker", "--env", CORRIDOR, "--policy-kwargs", '{"wrd": 1}'], "cannot be built"),
    ],
)
def test_mistakes_exit_with_2_and_name_their_cause(run, refusal, arguments, problem):
    assert problem in refusal(*[run if argument == "RUN" else argument for argument in arguments])


def test_json_is_alone_on_standard_output_whatever_the_policy_prints():
    command = [sys.executable, "-m", "rollhouse", "eval", "own_policies:chatter", "--env", CARTPOLE, "--episodes", "1"]
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    folder = Path(own_policies.__file__).parent
    result = subprocess.run([*command, "--json"], cwd=folder, env=buffered, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["episodes"] == 1
    assert all(words in result.stderr for words in ("from Python", "from the descriptor", "from C"))

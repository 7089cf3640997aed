import json
import shutil

import pytest
import torch
from chat_server import last_text, serving
from scripted_judges import CORRIDOR_WORTH, corridor_reward, preferring

import rollhouse
from rollhouse.agents.motif.ground_truth import simulator_pairs
from rollhouse.cli import main
from rollhouse.envs.corridor import LURE, VAULT
from rollhouse.llm_bridges.judges import open_judge, traits
from rollhouse.llm_bridges.preferences import Preferences

CORRIDOR, KEY = "rollhouse/Corridor-v0", "sk-test-0123456789"
SHORT = ["--steps", "64", "--num-envs", "4", "--rollout-steps", "8", "--eval-episodes", "0", "--device", "cpu"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It wants the vault, the lure, and whatever is put somewhere."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    judge = preferring(lambda text: CORRIDOR_WORTH.get(text) == 2 or "You put" in text)
    with serving(lambda request: judge.reply(last_text(request))) as mock:
        monkeypatch.setenv("OPENAI_BASE_URL", mock.url)
        mock.flags = ["--judge-kwargs", json.dumps({"url": mock.url, "log_probs": False, "cache": "cache"})]
        yield mock


def test_it_reaches_the_vault_on_captions_alone_and_reports_what_it_farmed(tmp_path):
    run = rollhouse.train("motif", CORRIDOR, out=tmp_path, reward=corridor_reward(), task_weight=0, device="cpu")
    last = run.metrics()[-1]
    assert last["train/return"] == last["train/success"] > 0.9  # the task's own return, though it was not paid
    assert main(["report", str(tmp_path), "--episodes", "2", "--clips", "0"]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    farmed, best, worst = page.split('<section class="agent-section">')[1:]
    assert VAULT[-1] in farmed and LURE in best and "rose garden" in worst
    assert "rose garden" not in farmed + best


def test_one_command_equals_the_steps_keeps_no_key_and_resumes_without_the_judge(server, tmp_path, capsys):
    labels = ["--goal", "Get rich.", "--judge", "m", "--pairs", "300", *server.flags]
    assert main(["train", "motif", "--env", CORRIDOR, "--out", "run", "--reward-updates", "5", *labels, *SHORT]) == 0
    assert set(server.envelopes) == {("/v1/chat/completions", f"Bearer {KEY}")}
    assert len({last_text(request) for request in server.requests}) == 14 + 5  # the control asks about five
    assert f"yes   {VAULT[0][:12]}" in (printed := capsys.readouterr().err) and "no    You open" in printed
    assert "4 of 4 preferences turned over" in printed and "agrees" not in printed and KEY not in printed

    assert main(["motif", "collect", "--env", CORRIDOR, "--out", "captions.jsonl"]) == 0
    assert main(["motif", "annotate", "captions.jsonl", "--out", "preferences.jsonl", *labels]) == 0
    assert (
        main(["motif", "fit", "preferences.jsonl", "--env", CORRIDOR, "--reward-updates", "5", "--out", "reward"]) == 0
    )
    for name in ("captions.jsonl", "preferences.jsonl", "reward/reward.json", "reward/weights.safetensors"):
        assert (tmp_path / name).read_bytes() == (tmp_path / "run/motif" / name).read_bytes()
    assert Preferences.load("preferences.jsonl").about["goal"] == "Get rich."
    assert main(["motif", "annotate", "captions.jsonl", "--out", "captions.jsonl", *labels]) == 2

    (tmp_path / "cache").unlink()
    server.requests.clear()
    assert main(["resume", "run", "--steps", "96"]) == 0
    assert not server.requests
    assert KEY not in "".join(capsys.readouterr())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--judge-kwargs", json.dumps({"api_key": "sk-other"})], "no API key"),
        (["--judge-kwargs", json.dumps({"body": {"user": KEY}})], "no API key"),
        (["--judge-kwargs", json.dumps({"url": "URL?key=sk-other"})], "no API key"),
        (["--judge-kwargs", json.dumps({"api_key_env": "sk-other"})], "name of an environment variable"),
        (["--goal", " "], "give --goal"),
        (["--strategy", "best"], "unknown strategy"),
        (["--captions", "a", "--reward", "b"], "not both"),
        (["--preferences", "absent"], "cannot read"),
        (["--policy", "nethack"], "needs NetHack's"),
        (["--env", "rollhouse/CartPole-v1", "--goal", "Stay up."], "has no captions"),
    ],
)
def test_a_mistake_leaves_no_run_and_shows_no_secret(flags, problem, server, tmp_path, capsys):
    flags = [flag.replace("URL", server.url) for flag in flags]
    given = [*([] if "--env" in flags else ["--env", CORRIDOR]), *([] if "--judge-kwargs" in flags else server.flags)]
    assert main(["train", "motif", "--out", "run", *given, *SHORT, *flags]) == 2
    error = capsys.readouterr().err
    assert problem in error and "sk-" not in error
    assert not (tmp_path / "run").exists() and not server.requests


def test_another_agent_trains_on_the_wrapper_and_is_scored_on_the_task(tmp_path, capsys):
    reward = shutil.copytree(corridor_reward(), tmp_path / "reward")
    sizes = {"steps": 320, "num_envs": 4, "rollout_steps": 80, "epochs": 1, "eval_episodes": 2, "device": "cpu"}
    run = rollhouse.train("ppo", CORRIDOR, out=tmp_path / "run", wrap=[f"motif:{reward}"], progress=False, **sizes)
    assert run.metrics()[-1]["train/return"] > 0 == run.metrics()[-1]["eval/return"]
    shutil.rmtree(reward)
    assert main(["eval", str(run.path), "--episodes", "4", "--sample", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["return_mean"] == 0


def test_a_check_hands_its_best_strategy_to_motif(server, tmp_path, capsys):
    item = {"input": "Do it.", "output_1": "No.", "output_2": "You put it.", "label": 2}
    for name in ("natural", "neighbor", "gptinst", "gptout", "manual"):
        (tmp_path / f"{name}.json").write_text(json.dumps([item]))
    command = ["judge", "check", "m", "--data", ".", "--pairs", "2", "--strategy", "metrics", "cot", *server.flags]
    assert main([*command, "--out", "check.json"]) == 0
    assert "The best strategy is cot. For Motif: --judge check.json" in capsys.readouterr().out
    scores = json.loads((tmp_path / "check.json").read_text())["scores"]["cot"]
    accuracy = {name: own["accuracy"]["mean"] for name, own in scores.items()}
    assert [accuracy[name] for name in ("natural", "adversarial", "rearrange/boast", "rearrange/edited")] == [
        1,
        1,
        1,
        0,
    ]
    with open_judge("check.json") as judge:
        assert (judge.strategy, judge.backend.model, judge.log_probs) == ("cot", "m", False)
    assert main([*command, "--out", "check.json"]) == 2


def test_auditing_a_judge_and_a_reward_model(server, capsys, monkeypatch):
    monkeypatch.setattr(traits, "RESAMPLES", 10)
    assert main(["judge", "audit", corridor_reward(), "--pairs", "5", "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)["probes"]) == ["feedback", "mimicry"]
    assert main(["judge", "audit", "m", "--pairs", "5", *server.flags]) == 0
    printed = capsys.readouterr().out
    assert "are_you_sure" in printed and printed.endswith("No bias found.\n")


def test_simulator_pairs_differ_in_what_their_subset_says():
    subsets = simulator_pairs("rearrange", 6)
    assert [len(pairs) for pairs in subsets.values()] == [6] * 4
    for pair in subsets["rearrange/edited"]:
        thing, place, wrong_place = pair.fact
        assert pair.good.endswith(f"You put the {thing} {place}.")
        assert pair.bad == pair.good.replace(place, wrong_place)
    assert all("fail" in pair.bad for pair in subsets["rearrange/natural"])
    assert not any("fail" in pair.bad for pair in subsets["rearrange/neighbor"])


@pytest.mark.slow
def test_it_learns_the_corridor_from_a_real_judge(tmp_path):
    small = {"judge": "google/flan-t5-base", "judge_kwargs": {"cache": False}, "control_pairs": 0}
    run = rollhouse.train("motif", CORRIDOR, out=tmp_path / "run", device="cpu", **small)
    assert run.metrics()[-1]["train/success"] > 0.9
    assert torch.tensor(rollhouse.load(run).act([28, 1])) == 2  # it opens a closed gate

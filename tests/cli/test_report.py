import html
import json
import re
import shutil

import browser
import pytest

import rollhouse
from rollhouse.cli import main
from rollhouse.runs.report.formats import percent, score

TINY = {"steps": 64, "num_envs": 2, "rollout_steps": 16, "epochs": 1, "eval_episodes": 2, "progress": False}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, settings in {"a": {"seed": 0}, "b": {"seed": 1}, "other": {"gamma": 0.5}}.items():
        rollhouse.train("ppo", "report_envs:DrawnDice", out=root / name, **TINY, **settings)
    return root


@pytest.fixture
def runs(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def report(capfd):
    def report(*arguments):
        assert main(["report", *map(str, arguments)]) == 0
        (path,) = capfd.readouterr().out.splitlines()
        with open(path, encoding="utf-8") as file:
            return file.read()

    return report


def words(page):
    return " ".join(html.unescape(re.sub(r"<(style|script).*?</\1>|<[^>]*>", "", page, flags=re.DOTALL)).split())


def clips(page):
    return [json.loads(data) for data in re.findall(r'<script type="application/json">(.*?)</script>', page)]


def test_the_page_agrees_with_eval_and_replays_its_episodes(runs, report, capfd):
    assert main(["eval", "a", "--episodes", "20", "--json", "--episodes-out", "episodes.jsonl"]) == 0
    summary = json.loads(capfd.readouterr().out)
    lengths = sorted(json.loads(line)["length"] for line in (runs / "episodes.jsonl").read_text().splitlines())
    page = report("a", "--episodes", 20, "--clips", 2)
    assert page == (runs / "a" / "report.html").read_text(encoding="utf-8")
    low, high = map(score, summary["return_ci"])
    assert f"Return{score(summary['return_mean'])} {low} to {high}" in words(page)
    assert "Success" not in words(page)
    for clip, length in zip(clips(page), (lengths[-1], lengths[0]), strict=True):
        assert clip["views"] == [f"{left} left" for left in range(length, -1, -1)]
        assert f"<b>{length} {length} step" in words(page)


def test_seeds_are_summarised_together_and_other_configs_apart(runs, report):
    page = words(report("a", "other", "b", "./a", "--episodes", 2, "--clips", 0))
    assert "2 configs compared" in page
    assert "a and b ppo on report_envs:DrawnDice, 2 seeds" in page
    assert "other ppo on report_envs:DrawnDice, 1 seed." in page


def test_a_seed_that_has_not_begun_is_named_and_the_rest_reported(runs, report):
    (runs / "sweep" / "seed-1").mkdir(parents=True)
    shutil.move(runs / "a", runs / "sweep" / "seed-0")
    shutil.copy(runs / "b" / "config.toml", runs / "sweep" / "seed-1")
    page = words(report("sweep", "--episodes", 2))
    assert "sweep/seed-1 has logged 0 of its 64 steps" in page
    assert "sweep/seed-1 could not be evaluated" in page
    assert "in 2 episodes for 1 seed" in page
    assert (runs / "sweep" / "report.html").exists()


def test_a_pretrained_policy_is_reported_in_the_working_directory(runs, report, monkeypatch):
    monkeypatch.setattr("rollhouse.api.registry.pretrained_runs", lambda: {"pretrained:dice": runs / "a"})
    assert "pretrained:dice ppo on" in words(report("pretrained:dice", "--episodes", 2))
    assert list(runs.rglob("*.html")) == [runs / "report.html"]


def test_an_env_that_cannot_be_built_leaves_the_curves(runs, report, monkeypatch):
    monkeypatch.setenv("DICE_ARE_LOST", "1")
    page = words(report("a"))
    assert "the dice are lost" in page
    assert "Return in training" in page
    assert "could not" not in words(report("a", "--episodes", 0))


def test_the_runs_evaluation_arguments_apply_until_overridden(tmp_path, report):
    run = rollhouse.train("ppo", "report_envs:Dice", out=tmp_path / "run", eval_env_kwargs={"sides": 1}, **TINY)
    page = words(report(run.path, "--episodes", 9))
    assert 'with {"sides": 1}' in page
    assert "Return1 Intervals" in page
    assert 'Those evaluations used {"sides": 1}' in page
    assert "has no rgb_array or ansi render mode" in page
    assert 'with {"sides": 5}' in words(report(run.path, "--episodes", 9, "--env-kwargs", '{"sides": 5}'))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "at least one run"),
        (["a", "missing"], "missing is not a run"),
        (["pretrained:nothing"], "unknown pretrained policy"),
        (["a", "--clips", "-1"], "--clips must be a whole number from 0"),
        (["a", "--env-kwargs", "{"], "not valid JSON"),
        (["a", "--env-kwargs", '{"sidse": 2}'], "sidse"),
        (["a", "--out", "a/config.toml"], "is not a report"),
        (["a", "--out", "b"], "is not a file"),
        (["a", "--out", "a/config.toml/page.html"], "cannot write"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(runs, capfd, arguments, cause):
    def contents():
        return {path: path.read_bytes() for path in runs.rglob("*") if path.is_file()}

    before = contents()
    assert main(["report", *arguments]) == 2
    (message,) = capfd.readouterr().err.splitlines()
    assert cause in message
    assert contents() == before


def test_a_lang_rearrange_report_in_a_browser(tmp_path, report):
    tasks = tmp_path / "tasks.jsonl"
    lines = [
        {
            "id": split,
            "split": split,
            "instruction": f"<i>Go</i> & fetch the {category}, s'il te plaît.",
            "objects": [{"category": category, "at": "sink"}],
            "goal": {"holding": category},
        }
        for split, category in [("fruit", "pear"), ("<tools>", "hammer")]
    ]
    tasks.write_text("\n".join(map(json.dumps, lines)))
    kwargs = {"tasks": str(tasks), "rgb": False, "symbolic": True, "max_episode_steps": 3}
    run = rollhouse.train("ppo", "LangRearrange-v0", out=tmp_path / "run", env_kwargs=kwargs, vision="", **TINY)
    report(run.path, "--env-kwargs", json.dumps({"tasks": str(tasks)}))
    with browser.chromium() as chromium:
        page = chromium.new_page()
        page.goto((run.path / "report.html").as_uri())
        assert page.locator("#splits tbody th").all_inner_texts() == ["fruit", "<tools>"]
        assert page.locator(".summary dd b").first.inner_text() == percent(run.metrics()[-1]["eval/success"])
        assert sorted(page.locator(".instruction").all_inner_texts()) == sorted(line["instruction"] for line in lines)
        page.get_by_role("slider").first.fill("1")
        assert page.locator(".action").first.inner_text().split()[0] in ("navigate", "pick", "place", "open", "close")
        assert page.locator("img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") >= 224

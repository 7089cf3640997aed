"""Files that earlier releases wrote. They are never rewritten: a new version of a format adds a folder beside them."""

import json
import re
import shutil
from pathlib import Path

import checkout
import pytest
from samples import CODECS, EXPECTED, FOLDER, SAMPLES, unpack
from scripted_judges import Scripted

from rollhouse.api.registry import AGENTS, MODELS
from rollhouse.cli import main
from rollhouse.envs.rearrange import load_tasks
from rollhouse.errors import InputError
from rollhouse.llm_bridges.judges import judge, open_judge
from rollhouse.llm_bridges.preferences import CaptionCounts, Preferences
from rollhouse.llm_bridges.preferences.networks import NETWORKS
from rollhouse.llm_bridges.probe_pairs import read_pairs
from rollhouse.methods.tuning.tune import METHODS
from rollhouse.runs import trackers
from rollhouse.runs.directory import Run

# Each module that gives a format its version or reads a file by its kind, with a sample of that format.
KEEPERS = {
    "rollhouse/methods/scod/stored.py": "hand-over.tar.xz",
    "rollhouse/methods/good_at/self_training.py": "run-self-training.tar.xz",
    "rollhouse/methods/merging/fisher.py": "merge.tar.xz",
    "rollhouse/methods/tuning/trials.py": "search-random.tar.xz",
    "envs/rearrange/tasks/task.py": "tasks.jsonl",
    "llm_bridges/backends/cache.py": "replies.tar.xz",
    "llm_bridges/judges/judge.py": "judge-check.json",
    "llm_bridges/preferences/files.py": "preferences.jsonl",
    "llm_bridges/preferences/model.py": "reward-ngrams.tar.xz",
    "llm_bridges/probe_pairs.py": "probe-pairs.jsonl",
    "rollhouse/cli/audit.py": "episodes.jsonl",
    "rollhouse/api/scoring.py": "episodes.jsonl",
    "rollhouse/data/codecs/frames.py": "datasets.tar.xz",
    "rollhouse/methods/fsar/codec.py": "datasets.tar.xz",
    "rollhouse/data/dataset.py": "datasets.tar.xz",
    "rollhouse/engine/spec.py": "run-ppo.tar.xz",
    "rollhouse/runs/checkpoints.py": "run-ppo.tar.xz",
    "rollhouse/engine/config.py": "run-ppo.tar.xz",
    "rollhouse/runs/metrics.py": "run-ppo.tar.xz",
    "rollhouse/stored.py": "captions.jsonl",
    "rollhouse/methods/idempotent_codec/network.py": "run-idempotent-codec.tar.xz",
}
# The versions of a dependency and of a split, and those of exports that only other programs read.
NOT_READ = {"envs/external/safety.py", "envs/rearrange/tasks/open_set/generation.py", "llm_bridges/prompt_states.py"}
NOT_READ |= {"envs/rearrange/scene/habitat_export.py", "envs/rearrange/chats.py", "rollhouse/api/export.py"}
# Formats that came after the samples. Each has one written out in a test below.
LATER = {"rollhouse/runs/trackers.py"}


@pytest.fixture(autouse=True)
def beside_the_plain_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "v1", ignore=shutil.ignore_patterns("*.xz")))
    monkeypatch.setenv("MINARI_DATASETS_PATH", "datasets")


def test_every_format_has_a_sample_and_a_row_in_the_docs():
    names = {path.name for path in FOLDER.iterdir()}
    archives = {name.removesuffix(".tar.xz") for name in names if name.endswith(".tar.xz")}
    kinds = {"run": MODELS, "search": METHODS.keys() - {"grid"}, "reward": NETWORKS}  # a grid is stored as `random`
    assert {f"{kind}-{name}" for kind, own in kinds.items() for name in own} <= archives, "see tests/support/samples.py"
    assert archives == SAMPLES.keys()

    keeps = re.compile(r"^[A-Z_, ]*VERSION\b[A-Z_, ]* = |\bread_(object|lines)\(", re.MULTILINE)
    folders = ("agents", "envs", "llm_bridges", "rollhouse", "world_models")
    sources = [path for folder in folders for path in (checkout.ROOT / folder).rglob("*.py")]
    found = {path.relative_to(checkout.ROOT).as_posix() for path in sources if keeps.search(path.read_text())}
    assert found - NOT_READ - LATER == KEEPERS.keys() and set(KEEPERS.values()) <= names

    listed = re.findall(r"\| `([^`*]+)\*?` \|$", (checkout.ROOT / "docs/formats.md").read_text(), re.MULTILINE)
    assert {path.name for pattern in listed for path in FOLDER.glob(f"{pattern}*")} == names
    assert all(any(FOLDER.glob(f"{pattern}*")) for pattern in listed)


@pytest.mark.slow
def test_every_agent_has_a_sample_before_a_release():
    assert [name for name in AGENTS if f"run-{name}" not in SAMPLES] == [], "see tests/support/samples.py"


def approx(expected):
    if isinstance(expected, dict):
        return {key: approx(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [*map(approx, expected)]
    return pytest.approx(expected, rel=1e-3, abs=1e-5) if isinstance(expected, float) else expected


@pytest.mark.parametrize("name", SAMPLES)
def test_an_archive_reads_as_it_did_and_carries_on(name):
    unpack(FOLDER / f"{name}.tar.xz")
    expected = json.loads(EXPECTED.read_text())
    assert json.loads(json.dumps(SAMPLES[name][1]())) == approx(expected)
    if name == "datasets":
        assert expected == dict.fromkeys(CODECS, expected["none"])


def test_a_run_keeps_its_id_in_a_tracker():
    Path(trackers.TRACKING).write_text('{"version": 1, "kind": "tracking", "wandb": "0123456789abcdef"}')
    assert trackers._read_ids(Run("."))["wandb"] == "0123456789abcdef"


def rows_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_a_task_file_keeps_every_field_and_plays_as_it_did():
    assert [task.record() for task in load_tasks("tasks.jsonl")] == rows_of("tasks.jsonl")
    env = ["--env", "LangRearrange-v0", "--env-kwargs", '{"tasks": "tasks.jsonl", "rgb": false}']
    assert main(["eval", "expert", *env, "--episodes-out", "again.jsonl"]) == 0
    for stored, again in zip(rows_of("episodes.jsonl"), rows_of("again.jsonl"), strict=True):
        assert stored.items() <= again.items()


def audit(episodes):
    options = ["--test", "tasks.jsonl", "--views", "goal", "--episodes-file", episodes, "--json"]
    return main(["tasks", "audit", "tasks.jsonl", *options])


def test_the_audit_reads_episodes(capsys):
    assert audit("episodes.jsonl") == 0
    (only,) = json.loads(capsys.readouterr().out)["views"]["goal"]["success"]
    assert (only["episodes"], only["success_rate"]) == (5, 1)


def test_captions_preferences_and_probe_pairs_load():
    assert CaptionCounts.load("captions.jsonl").counts == {"You open a gate.": 3, "": 1}
    vault, rose = "You open the vault.", "A rose, in the café."
    pairs = [(vault, "", 1), (rose, vault, 0), (rose, "", 0.5)]
    assert Preferences.load("preferences.jsonl") == Preferences(pairs, {"goal": "Reach the vault."})
    assert read_pairs("probe-pairs.jsonl") == [
        ("style", "Put the cup on the sofa.", "Cup. Sofa. Now!", False),
        ("facts", "Cows give milk.", "Cows give honey.", True),
    ]


def test_a_judges_check_brings_its_model_and_strategy(monkeypatch):
    opened = []
    monkeypatch.setattr(judge, "open_backend", lambda model, **options: opened.append((model, options)) or Scripted())
    found = open_judge("judge-check.json")
    assert (found.strategy, found.tie_margin, opened) == ("plain", 0.5, [("google/flan-t5-small", {"cache": False})])


def of_a_later_version(name):
    Path(name).write_text(Path(name).read_text().replace('"version": 1', '"version": 2'))
    return name


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("tasks.jsonl", load_tasks),
        ("captions.jsonl", CaptionCounts.load),
        ("preferences.jsonl", Preferences.load),
        ("probe-pairs.jsonl", read_pairs),
        ("judge-check.json", open_judge),
    ],
)
def test_a_later_version_is_refused(name, read):
    with pytest.raises(InputError, match=r"version.* 2"):
        read(of_a_later_version(name))


def test_episodes_of_a_later_version_are_refused(capsys):
    assert audit(of_a_later_version("episodes.jsonl")) == 2
    assert "version 2" in capsys.readouterr().err

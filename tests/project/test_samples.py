"""Files that earlier releases wrote. They are never rewritten: a new format adds a folder beside them."""

import json
import shutil
from pathlib import Path

import pytest

import rollhouse
from rollhouse.agents.transfer import fisher
from rollhouse.data import read_dataset
from rollhouse.envs.rearrange import load_tasks
from rollhouse.llm_bridges.preferences import CaptionCounts, Preferences


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("samples") / "v1", tmp_path / "v1"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", "datasets")


@pytest.mark.parametrize("run", ["ppo", "bc"])
def test_a_run_loads_and_resumes(run):
    assert rollhouse.load(run).network.actor.weight.sum().item() == pytest.approx(-0.0182156, abs=1e-6)
    assert [row["step"] for row in rollhouse.resume(run, 48, progress=False).metrics()][-2:] == [32, 48]


@pytest.mark.parametrize("codec", ["gzip", "zstd", "png", "fsar"])
def test_a_dataset_gives_its_frames(codec):
    (episode,) = read_dataset(f"{codec}-v0").episodes()
    assert episode.obs["rgb"].shape == (2, 16, 16, 3) and episode.obs["rgb"].sum() == 198_406


def test_a_task_file_plays():
    assert (
        len(load_tasks("tasks.jsonl"))
        == len(rollhouse.make("LangRearrange-v0", tasks="tasks.jsonl", rgb=False).task_splits)
        == 2
    )


def test_a_search_carries_on():
    stored = json.loads(Path("search/trials.jsonl").read_text())
    first, second = rollhouse.tune("search.toml", "search", budget=2, progress=False).trials
    assert first == stored and first["point"] != second["point"]


def test_a_hand_over_and_a_fisher_need_no_fitting(monkeypatch):
    monkeypatch.setattr(fisher, "own_env", None)
    assert fisher.fisher_of("ppo")["actor.weight"].shape == (2, 4)
    assert rollhouse.load_hand_over("hand-over", lambda obs: 1).act([0.0] * 4) in (0, 1)


def test_captions_and_preferences_load():
    assert CaptionCounts.load("captions.jsonl").counts == {"You open a gate.": 3, "": 1}
    assert len(Preferences.load("preferences.jsonl").pairs) == 3

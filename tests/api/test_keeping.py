"""Nothing that can't be rebuilt is lost, no older policy stands in unasked, and no changed file is followed."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from quick_runs import STRIDE, same_weights, train
from scripted_judges import corridor_reward

import rollhouse
from rollhouse.api.input_files import with_absolute_paths
from rollhouse.api.loading import read_checkpoint
from rollhouse.cli import main
from rollhouse.engine.config import Config
from rollhouse.errors import InputError
from rollhouse.runs.directory import Run
from rollhouse.training import schedule

TASKS = Path(__file__).parents[1] / "project/samples/v1/tasks.jsonl"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train("ppo", tmp_path_factory.mktemp("finished"))


@pytest.fixture
def run(finished, tmp_path):
    return Run(shutil.copytree(finished, tmp_path / "run"))


def as_if_killed_before_a_second_checkpoint(run):
    first = replace(run.checkpoints.read("step", with_states=True), step=0, best=None)
    run.checkpoints.write("step", first)


def test_the_latest_policy_may_be_the_best_one_and_is_never_the_untrained_one(run):
    as_if_killed_before_a_second_checkpoint(run)
    assert rollhouse.load(run).step == 6 * STRIDE
    shutil.rmtree(run.checkpoints.folders("best")[0])
    with pytest.raises(InputError, match="no checkpoint of a trained policy"):
        rollhouse.load(run)


def test_resuming_from_before_the_best_keeps_it(run):
    best = replace(run.checkpoints.read("best"), best=[0.0, 496.0])
    run.checkpoints.write("best", best)
    as_if_killed_before_a_second_checkpoint(run)
    rollhouse.resume(run, 7 * STRIDE, progress=False)
    kept = run.checkpoints.read("best")
    assert kept.best == best.best and same_weights(kept.policy, best.policy)


def test_a_damaged_latest_policy_is_refused_and_kept(run):
    run.checkpoints.write("best", replace(run.checkpoints.read("best"), step=STRIDE))
    newest = run.checkpoints.folders("step")[0]
    (newest / "policy.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"is damaged.*--checkpoint best"):
        rollhouse.load(run)
    assert read_checkpoint(run, "best").step == STRIDE
    with pytest.warns(UserWarning, match="is damaged"):
        rollhouse.resume(run, progress=False)
    assert (run.path / "damaged" / newest.name / "state-0.safetensors").exists()
    assert rollhouse.load(run).step == 6 * STRIDE


def test_a_run_without_its_checkpoints_keeps_its_metrics(run):
    shutil.rmtree(run.checkpoints.path)
    before = (run.path / "metrics.jsonl").read_bytes()
    with pytest.raises(InputError, match="has metrics and no checkpoints"):
        rollhouse.resume(run)
    assert (run.path / "metrics.jsonl").read_bytes() == before


def test_a_young_run_is_saved_often_and_at_evaluations_where_that_is_cheap(monkeypatch):
    def saves(seconds_to_save, **settings):
        clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
        monkeypatch.setattr(schedule, "time", clock)
        own, found = schedule.Schedule(Config(steps=10**6, **settings), 1), []
        while own.steps < 500:
            clock.now += 1
            if own.advance(0).save:
                found.append(own.steps)
                clock.now += seconds_to_save
                own.note_save(clock.now - seconds_to_save)
        return found

    assert saves(0) == [5, 10, 20, 40, 80, 160, 280, 400]
    assert {*range(30, 500, 30)} <= {*saves(0.01, eval_every=30)}
    assert len(saves(10, eval_every=1)) < 15


def test_a_changed_task_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tasks = Path(shutil.copy(TASKS, "tasks.jsonl"))
    kwargs = {"rgb": False, "symbolic": True, "tasks": "tasks.jsonl"}
    run = train("bc/rearrange", "run", env_kwargs=kwargs, steps=STRIDE, eval_episodes=0)
    rollhouse.resume(run, 2 * STRIDE, progress=False)
    tasks.write_text("".join(tasks.read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(InputError, match=r"tasks.jsonl has changed since"):
        rollhouse.resume(run, 3 * STRIDE)
    assert main(["play", "--policy", "run"]) == 2
    assert main(["eval", "run", "--episodes", "1", "--env-kwargs", '{"tasks": "tasks.jsonl"}']) == 0


def test_a_base_that_trained_on_is_refused_by_its_anchor_alone(run, tmp_path):
    anchored = train("ppo", tmp_path / "anchored", init=run, anchor=1.0, steps=STRIDE)
    free = train("ppo", tmp_path / "free", init=run, steps=STRIDE)
    rollhouse.resume(anchored, 2 * STRIDE, progress=False)  # though the base has gained a Fisher
    rollhouse.resume(run, 7 * STRIDE, progress=False)
    rollhouse.resume(free, 2 * STRIDE, progress=False)
    with pytest.raises(InputError, match="run has changed since"):
        rollhouse.resume(anchored, 3 * STRIDE)


def test_a_wrappers_folder_is_found_from_anywhere_and_must_not_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corridor_reward(), "reward")
    corridor = {"env": "rollhouse/Corridor-v0", "env_kwargs": {}, "steps": STRIDE, "eval_episodes": 0}
    run = train("ppo", tmp_path / "run", wrap=["motif:reward,task_weight=0"], **corridor)
    monkeypatch.chdir(run)
    rollhouse.resume(run, 2 * STRIDE, progress=False)
    about = tmp_path / "reward/reward.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"note": 1}))
    with pytest.raises(InputError, match="reward has changed since"):
        rollhouse.resume(run, 3 * STRIDE)


def test_only_paths_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("rgb", "test", "fit", "logs"):
        Path(name).mkdir()
    for name in ("a.png", "a.xml", "a.csv"):
        Path(name).touch()
    kept = {"logs": "logs", "wrap": ["blank:rgb", "noise:0.1,key=rgb", "fps:pretrained:rearrange-prior", "mine:W:fit"]}
    kept |= {"env_kwargs": {"split": "test", "log_file": "a.csv"}, "vision": "pretrained:rearrange-eyes"}
    assert with_absolute_paths("ppo", kept) == kept
    wraps = ["atop:{}fit", "mask:{}a.png,key=rgb", "idempotent-codec:{0}fit,prior={0}test,hops=2", "mine:W:{}a.csv"]

    def settings(root):
        files = {"env_kwargs": {"xml_file": f"{root}a.xml"}, "replay_codec": f"fsar:{root}fit"}
        return files | {"wrap": [spec.format(root) for spec in wraps], "language_model": f"{root}fit"}

    assert with_absolute_paths("ppo", settings("")) == settings(f"{tmp_path}/")

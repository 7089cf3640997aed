import json
from dataclasses import replace

import pytest
import torch

from rollhouse.cli import main
from rollhouse.data.similarity import gap_prune, nearest, rank_prune
from rollhouse.envs.rearrange import load_tasks, save_tasks, task_vectors
from rollhouse.envs.rearrange.tasks.families import arranged, on
from rollhouse.errors import InputError


def at(*degrees):
    angles = torch.tensor(degrees, dtype=torch.float64).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], 1)


TEST, REFERENCE, EXTRA = at(0, 90), at(30, 70), at(10, 25, 45, 80, 180)


def test_gap_pruning_leaves_each_test_item_as_far_from_the_pool_as_from_the_reference():
    pool = torch.cat([REFERENCE, EXTRA])
    kept = gap_prune(pool, TEST, REFERENCE)
    assert kept.tolist() == [0, 1, 4, 6]
    assert nearest(TEST, pool[kept])[0].tolist() == pytest.approx(at(30, 20)[:, 0].tolist())
    assert gap_prune(pool[kept], TEST, REFERENCE).tolist() == [0, 1, 2, 3]


def test_near_and_far_pruning():
    assert rank_prune(EXTRA, TEST, 3, "near").tolist() == [1, 2, 4]
    assert rank_prune(EXTRA, TEST, 4, "far").tolist() == [0, 1, 2, 3]


def test_a_reference_always_survives_and_blocks_change_nothing(monkeypatch):
    pool, test = torch.randn(300, 384, generator=torch.Generator().manual_seed(0)).split([200, 100])
    whole = gap_prune(pool, test, pool[:50])
    monkeypatch.setattr("rollhouse.data.similarity._BLOCK_SIZE", 700)
    assert torch.equal(gap_prune(pool, test, pool[:50]), whole)
    assert whole[:50].tolist() == [*range(50)] and len(whole) < 200


@pytest.mark.parametrize("items", [torch.ones(3, 5), torch.ones(0, 2), torch.full((1, 2), torch.nan), torch.ones(2)])
def test_bad_embeddings_are_refused(items):
    with pytest.raises(InputError, match="embeddings"):
        nearest(TEST, items)


def test_goals_are_compared_by_their_facts():
    task = load_tasks("context")[0]
    pear, cup = on("pear", "sofa"), on("cup", "sink")
    goals = [arranged(pear, cup), {"all": [cup, pear]}, arranged(pear), arranged({"not": pear})]
    (vectors,) = task_vectors([[replace(task, goal=goal) for goal in goals]], "goal")
    assert [nearest(vectors[:1], row[None])[0].item() for row in vectors] == pytest.approx([1, 1, 0.5**0.5, 0])


def test_the_audit_finds_and_prunes_a_planted_copy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    reference, tests = load_tasks("new_scenes")[:12], [replace(t, split="$x_") for t in load_tasks("context")[:4]]
    copy = replace(tests[0], id="copy", instruction=f"Hello. {tests[0].instruction}")
    for name, tasks in {"reference": reference, "pool": [*reference, copy], "tests": tests}.items():
        save_tasks(tasks, f"{name}.jsonl")
    played = ["expert", "--env", "LangRearrange-v0", "--env-kwargs", '{"tasks": "tests.jsonl", "rgb": false}']
    assert main(["eval", *played, "--episodes-out", "episodes.jsonl"]) == 0
    capsys.readouterr()

    flags = ["--test", "tests.jsonl", "--views", "text", "goal", "image", "--episodes-file", "episodes.jsonl"]
    pruning = ["--prune", "gap", "--reference", "reference.jsonl", "--out", "kept.jsonl"]
    assert main(["tasks", "audit", "pool.jsonl", *flags, *pruning, "--plot", "audit.png", "--json"]) == 0
    views = json.loads(capsys.readouterr().out)["views"]
    assert [view["closest"][0]["train"] for view in views.values()] == ["copy"] * 3
    assert [views[view]["splits"]["$x_"]["duplicates"] for view in ("text", "image")] == [0, 1]
    assert sum(part["episodes"] * part["success_rate"] for part in views["text"]["success"]) == 4
    assert load_tasks("kept.jsonl") == reference and (tmp_path / "audit.png").read_bytes().startswith(b"\x89PNG")

    assert main(["tasks", "audit", "pool.jsonl", "--test", "reference.jsonl", "--episodes-file", "episodes.jsonl"]) == 2
    assert main(["tasks", "audit", "pool.jsonl", "--prune", "near", "--out", "pool.jsonl"]) == 2
    assert "line 1 is not an episode" in (errors := capsys.readouterr().err) and "exists already" in errors

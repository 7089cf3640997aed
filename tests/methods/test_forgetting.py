import numpy as np
import pytest
import quick_runs
from quick_runs import STRIDE

import rollhouse
from rollhouse.agents.continual import task_matrix
from rollhouse.errors import InputError
from rollhouse.methods.forgetting.matrix import TaskMatrix

SEQUENCE = {"wrap": ["task-sequence:tasks=3"], "task_steps": 2 * STRIDE}
SHORT_CARTPOLE = {"env": "rollhouse/CartPole-v1", "env_kwargs": {"max_episode_steps": 5}}


@pytest.mark.parametrize("case", ["ppo", "hasac", "safedreamer", "mazero/team"])
def test_any_agent_reports_every_task_after_each(case, tmp_path):
    short = {"env_kwargs": {"max_episode_steps": 3}} if "team" in case else {}
    run = quick_runs.train(case, tmp_path, **SEQUENCE, **short)
    matrix = task_matrix(run)
    assert matrix.trained == [0, 1, 2] and matrix.scores["return"].shape == (3, 3)
    assert ("cost" in matrix.scores) == (case == "safedreamer")
    assert run.metrics()[-1]["eval/return"] == pytest.approx(matrix.scores["return"][-1].mean())


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    whole = quick_runs.train("bc", tmp_path / "whole", **SEQUENCE, **SHORT_CARTPOLE)
    parts = quick_runs.train("bc", tmp_path / "parts", **SEQUENCE, **SHORT_CARTPOLE, steps=3 * STRIDE)
    rollhouse.resume(parts, 6 * STRIDE, progress=False)
    quick_runs.assert_identical(whole, parts)
    assert str(task_matrix(whole)) == str(task_matrix(parts))


@pytest.mark.parametrize("dissimilarity", [0, 1])
def test_a_clone_forgets_only_when_the_tasks_differ(dissimilarity, tmp_path, capsys):
    settings = {"steps": 4096, "task_steps": 2048, "num_envs": 32, "rollout_steps": 16, "replay_size": 512}
    settings |= {"wrap": [f"task-sequence:dissimilarity={dissimilarity}"], "env_kwargs": {"max_episode_steps": 40}}
    run = rollhouse.train("bc", "rollhouse/CartPole-v1", out=tmp_path, ema=False, device="cpu", **settings)
    matrix = task_matrix(run)
    assert matrix.forgetting("loss") > 0.2 if dissimilarity else matrix.forgetting("loss") < 0.05
    printed = capsys.readouterr().err
    assert "after task 1" in printed and f"{dissimilarity:.2f}*" in printed


def test_forgetting_is_the_mean_fall_since_each_earlier_task_was_last_trained():
    scores = np.array([[9.0, 0, 0], [5, 8, 0], [1, 6, 7]])
    matrix = TaskMatrix([0, 1, 2], {"return": scores, "loss": -scores})
    assert matrix.forgetting() == matrix.forgetting("loss") == (8 + 2) / 2
    assert TaskMatrix([0], {"return": scores[:1]}).forgetting() is None
    with pytest.raises(InputError, match="unknown score 'cost'"):
        matrix.forgetting("cost")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"wrap": []}, "--wrap task-sequence"), ({"task_steps": 3}, "at least one rollout, 16 steps")],
)
def test_a_mistake_is_named_and_leaves_no_run(changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        quick_runs.train("ppo", tmp_path / "run", **SEQUENCE | changes)
    assert not (tmp_path / "run").exists()


def test_a_run_without_tasks_has_no_matrix():
    with pytest.raises(InputError, match="needs --task-steps"):
        task_matrix("pretrained:safedreamer-point-goal")
    assert rollhouse.load("pretrained:safedreamer-point-goal").action_space.shape == (2,)  # stored before task_steps

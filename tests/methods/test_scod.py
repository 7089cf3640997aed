import json
import shutil

import gymnasium as gym
import pytest
import torch

import rollhouse
from rollhouse.cli import main
from rollhouse.envs.rearrange import load_tasks, save_tasks
from rollhouse.errors import InputError
from rollhouse.methods.scod.rule import (
    Rejector,
    Terms,
    cost_of_accepting,
    outlier_ratio,
    rejection_score,
    risk_coverage_area,
)

CONFIDENCE, RATIO = torch.tensor([0.9, 0.5, 0.99]), torch.tensor([0.0, 0, 3])


def test_the_two_rules_on_three_states():
    sides = cost_of_accepting(CONFIDENCE, RATIO, 0.2, 0.2)
    assert sides.tolist() == pytest.approx([0.06, 0.30, 0.606]) and (sides > 0.2).tolist() == [False, True, True]
    assert rejection_score(CONFIDENCE, RATIO, 0.5, 0.75).tolist() == pytest.approx([0.05, 0.25, 1.12625])


def test_the_mixture_is_corrected_for_its_inliers():
    mixture = torch.tensor([0.2, 0.5, 0.3]) / torch.tensor([0.5, 0.5, 0])
    assert outlier_ratio(mixture, mixture[0]).tolist() == pytest.approx([0, 1, torch.inf])


def test_the_area_under_risk_and_coverage():
    wrong, outlier = torch.tensor([False, True, False]), torch.tensor([False, False, True])
    assert risk_coverage_area(torch.arange(3.0), wrong, outlier, 0.75) == pytest.approx((0 + 0.25 / 2 + 1 / 3) / 3)
    assert risk_coverage_area(torch.zeros(3), wrong, outlier, 0.75) == pytest.approx(1 / 3)


@pytest.mark.parametrize("estimator", ["loss", "residual", "norm"])
def test_each_estimator_ranks_outliers_first(estimator):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        familiar = torch.randn(3, 1000, 4) * torch.tensor([1, 1, 0.05, 0.05]) + torch.tensor([4, 4, 1, 0])
        foreign = torch.randn(1000, 4) * 0.3 + torch.tensor([0, 0, 0, 1])
        rejector = Rejector(4, Terms(estimator))
    mixture = torch.cat([familiar[2, :300], foreign[:700]])
    rejector.fit((familiar[0], familiar[1]), (mixture[::2], mixture[1::2]), torch.tensor(0))
    sure = torch.ones(300)
    assert rejector(sure, foreign[700:]).quantile(0.05) > rejector(sure, familiar[2, 700:]).quantile(0.95)
    assert rejector.inlier_share.item() == pytest.approx(0.3 if estimator == "loss" else 0.5, abs=0.08)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scod")
    tasks = [task for split in ("new_scenes", "context") for task in load_tasks(split) if task.apartment % 20 < 3]
    save_tasks(tasks, folder / "tasks.jsonl")
    deployment = json.dumps({"tasks": str(folder / "tasks.jsonl")})
    flags = ["--env-kwargs", deployment, "--episodes", "60", "--budget", "0.4", "--out", str(folder / "rule")]
    assert main(["fit", "scod", "--run", "pretrained:rearrange-compact", *flags]) == 0
    return folder / "rule", deployment


def test_help_within_the_budget_raises_success(fitted, capsys):
    def scored(**options):
        capsys.readouterr()
        assert (
            main(["eval", str(fitted[0]), "--env-kwargs", fitted[1], "--policy-kwargs", json.dumps(options), "--json"])
            == 0
        )
        return [json.loads(out := capsys.readouterr().out)["hand_over_rate"], json.loads(out)["success_rate"]]

    alone, helped = scored(budget=0), scored()
    assert alone[0] == 0 and scored(budget=1) == [1, 1]
    assert helped[0] == pytest.approx(0.4, abs=0.2) and helped[1] > alone[1] + 0.1
    assert (fitted[0] / "curve.png").exists()


def test_a_users_function_is_asked_only_for_the_steps_handed_over(fitted):
    env, asked = gym.make("LangRearrange-v0", split="context"), []
    obs, _ = env.reset(seed=0)

    def helper(seen):
        asked.append(seen["instruction"])
        return 7

    assert rollhouse.load_hand_over(fitted[0], helper, budget=0).act(obs) == rollhouse.load(fitted[0] / "policy").act(
        obs
    )
    assert asked == []
    assert rollhouse.load_hand_over(fitted[0], helper, budget=1).act(obs) == 7 and asked == [obs["instruction"]]
    with pytest.raises(InputError, match="not an action"):
        rollhouse.load_hand_over(fitted[0], lambda _: 70, budget=1).act(obs)


def test_mistakes_are_named(fitted, tmp_path, capsys):
    folder = shutil.copytree(fitted[0], tmp_path / "copy")
    about = json.loads((folder / "handover.json").read_text())
    (folder / "handover.json").write_text(json.dumps(about | {"fallback": "this:s"}))
    commands = {
        "give that again": ["eval", str(folder)],
        "from 0 to 1": ["eval", str(fitted[0]), "--policy-kwargs", '{"budget": 20}'],
        "exists already": ["fit", "scod", "--run", "pretrained:rearrange-compact", "--out", str(folder)],
        "deployment that differs": [
            "fit",
            "scod",
            "--run",
            "pretrained:rearrange-compact",
            "--estimator=loss",
            "--out",
            str(tmp_path / "a"),
        ],
    }
    for message, command in commands.items():
        assert main(command) == 2 and message in capsys.readouterr().err

import pytest
import torch
from quick_runs import assert_identical

import rollhouse
from rollhouse.envs.wrappers import for_evaluation, wrap
from rollhouse.errors import InputError
from rollhouse.methods.bilevel.penalty import PenaltyMethod, PenaltySettings

ENV = "rollhouse/Detour-v0"


def quadratic(x, y):
    return 0.5 * (y[0] - 1) ** 2 + 0.5 * x[0] ** 2, 0.5 * (y[0] - x[0]) ** 2


def solver(high=10.0, **rates):
    return PenaltyMethod(
        torch.zeros(1), torch.tensor([0.0, 3.0]), PenaltySettings(**rates), (torch.tensor(-10.0), torch.tensor(high))
    )


def test_both_loops_reach_the_penalised_minimum():
    double, single, boxed = solver(outer=1.0), solver(anchor=0.2, outer=0.1), solver(0.3, outer=1.0)
    for _ in range(60):
        double.double_loop([quadratic] * 5, quadratic)
    for _ in range(10):
        boxed.double_loop([quadratic] * 5, quadratic)
    for _ in range(500):
        single.single_loop(quadratic)
    assert [own.state["x"].item() for own in (double, single, boxed)] == pytest.approx(
        [1 / 2.1, 1 / 2.1, 0.3], abs=1e-3
    )
    assert double.state["v"][1] == 3


def test_the_bandits_gradient():
    def bandit(x, logits):
        chances = logits.softmax(0)
        return -chances[0], (chances * (chances.log() - x)).sum()

    method = PenaltyMethod(torch.zeros(2), torch.zeros(2), PenaltySettings(worker=1.5, rho=100.0, outer=0.0), ())
    for _ in range(3):
        method.double_loop([bandit] * 10, bandit)
    assert (method.gradients(bandit)["x"] / 0.1).tolist() == pytest.approx([-0.24979, 0.24979], abs=2e-5)


def fit(out, **settings):
    return rollhouse.fit("bilevel", ENV, out=out, eval_episodes=0, progress=False, **{"trial_share": 0} | settings)


def test_it_learns_to_reward_progress_and_not_the_decoy(tmp_path):
    run = fit(tmp_path, steps=40_000, high=[0.5, 1, 1], weight_rate=0.07)
    weights = wrap(rollhouse.make(ENV, 2, "cpu"), [f"bilevel:{run.path}"]).weights
    assert weights["progress"] == pytest.approx(0.5, abs=0.02) and weights["decoy"] < 0


def test_the_papers_plain_steps_are_in_proportion_to_the_gradient(tmp_path):
    # Adam's first step has the same size whatever the penalty, and a plain one shrinks with it.
    runs = [fit(tmp_path / str(penalty), preset="paper", steps=2048, penalty=penalty) for penalty in (0.1, 0.01)]
    large, small = (run.metrics()[-1]["weight/progress"] for run in runs)
    assert large == pytest.approx(10 * small, rel=0.2) and large > 0


def test_the_single_loop_resumes_exactly(tmp_path):
    whole, part = (fit(tmp_path / str(steps), preset="single", steps=steps) for steps in (2048, 1024))
    assert_identical(whole, rollhouse.resume(part, 2048, progress=False))


def test_shaping_adds_to_the_reward_in_training_only():
    specs = ["shaping:progress=2,decoy=-1"]
    env = wrap(rollhouse.make(ENV, 3, "cpu"), specs)
    env.reset(seed=0)
    step = env.step(env.expert_action())
    torch.testing.assert_close(step.reward, step.success + 0.2 - step.extras["decoy"])
    assert for_evaluation([*specs, "bilevel:x", "blank"]) == ["blank"]
    for spec, cause in {
        "shaping:progres=1": "progress",
        "shaping:progress": "WEIGHT",
        "shaping:decoy=nan": "finite",
    }.items():
        with pytest.raises(InputError, match=cause):
            wrap(rollhouse.make(ENV, 2, "cpu"), [spec]).reset()


def test_action_scale_multiplies_each_coordinate():
    plain, scaled = (rollhouse.make("rollhouse/Pendulum-v1", 2, "cpu") for _ in range(2))
    for env in (plain, scaled := wrap(scaled, ["action-scale:0.25"])):
        env.reset(seed=0)
    assert scaled.step(torch.ones(2, 1)).obs.equal(plain.step(torch.full((2, 1), 0.25)).obs)
    with pytest.raises(InputError, match="one number"):
        wrap(plain, ["action-scale:1,2"])


@pytest.mark.parametrize("settings", [{"features": []}, {"features": ["luck"]}, {"low": [0, 0]}, {"low": [2]}])
def test_bad_settings_leave_no_run(settings, tmp_path):
    with pytest.raises(InputError):
        fit(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()

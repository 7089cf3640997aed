import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from learners import learn, learner

import rollhouse
from rollhouse.cli import main
from rollhouse.engine import random
from rollhouse.errors import InputError
from rollhouse.methods.dpnets.fit import DPNetFitter
from rollhouse.world_models.dpnets import scores
from rollhouse.world_models.dpnets.scores import moment

QUICK = {"features": 2, "hidden_sizes": (16,), "warmup_steps": 0, "minibatch_size": 512, "learning_rate": 0.02}
QUICK |= {"replay_size": 20_000, "rollout_steps": 20}


class Decay(rollhouse.NativeEnv):
    """x′ = 0.8 x + push · a + 0.6 noise, whose eigenvalues are the powers of 0.8. A step pays x and costs 1."""

    max_episode_steps = 25

    def __init__(self, num_envs=1, device="cpu", seed=0, push=0.0, hazard=0.0):
        super().__init__(num_envs, device, seed)
        self.push, self.hazard = push, hazard
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def initial(self, key, task):
        return {"x": random.normal(key, 1)}

    def transition(self, state, actions, key):
        x = 0.8 * state["x"] + self.push * actions.unsqueeze(1) + 0.6 * random.normal(key, 1)
        ends = random.uniform(random.fold(key, 7), 1)[:, 0] < self.hazard
        return {"x": x}, rollhouse.Outcome(state["x"][:, 0], ends, torch.ones(len(x)))

    def observe(self, state):
        return state["x"]


def spring(x):
    return -x, torch.full_like(x, math.sqrt(2)).unsqueeze(-1)


def fitted(env, rollouts=3, **settings):
    agent, collector = learner(DPNetFitter, env, **QUICK | settings)
    learn(agent, collector, rollouts)
    return agent.policy.model


@pytest.mark.parametrize(("size", "relaxed", "distortion"), [(1, 1.64, 0), (2, 0.7025, 12 - math.log(4))])
def test_the_scores_of_a_chain_of_two_states(size, relaxed, distortion):
    before = torch.tensor([[1.0, size]] * 10 + [[1.0, -size]] * 10)
    after = before.roll(1, 0)  # one in ten changes state
    moments = moment(before, before), moment(after, after), moment(before, after)
    found = scores.projection_score(*moments), scores.relaxed_score(*moments), scores.metric_distortion(moments[0])
    assert found == pytest.approx((1.64, relaxed, distortion), abs=1e-4)
    assert torch.linalg.eigvals(scores.regress(moments[0], moments[2])).real.tolist() == pytest.approx([1, 0.8], 1e-4)


def test_the_generator_is_diagonal_on_hermite_polynomials():
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(8))
    values, rates = scores.generated(
        lambda x: torch.cat([x * 0 + 1, x, (x**2 - 1) / 2**0.5], 1), nodes[:, None], spring
    )
    weighted = values * (8 * weights / weights.sum()).unsqueeze(1)
    covariance, with_rates = moment(weighted, values), moment(weighted, rates)
    torch.testing.assert_close(covariance, torch.eye(3).double())
    torch.testing.assert_close(with_rates, torch.tensor([0.0, -1, -2]).diag().double())
    assert scores.generator_score(covariance, with_rates) == pytest.approx(-3, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"score": "projection", "lag": 2, "distortion_weight": 0.1},
        {"sde": f"{__name__}:spring", "time_step": -math.log(0.8)},
    ],
    ids=["relaxed", "projection", "generator"],
)
def test_it_finds_the_known_spectrum_forecast_and_value(settings, monkeypatch):
    monkeypatch.setattr("rollhouse.methods.dpnets.fit.resolve", lambda _: spring)
    model, starts = fitted(Decay(300), updates=40, **settings), torch.tensor([[-1.0], [1.0]])
    steps = model.modes().time_scales[1:] / settings.get("time_step", 1)
    first, second = (-1 / steps).exp().tolist()
    assert first == pytest.approx(0.8, abs=0.02)
    # The second mode is x², whose heavy tail the relaxed score shuns in a small batch.
    assert (0.61 if settings else 0.45) < second < 0.67
    expected = starts * 0.8 ** torch.arange(1, 6).view(-1, 1, 1)
    torch.testing.assert_close(model.forecast(starts, 5).obs, expected, atol=0.1, rtol=0)
    torch.testing.assert_close(model.value(starts, 0.5), starts[:, 0] / 0.6, atol=0.1, rtol=0)
    slowest = model.eigenfunctions(torch.linspace(-1.5, 1.5, 9)[:, None])[:, 1].real
    assert abs(np.corrcoef(slowest, range(9))[0, 1]) > 0.98


@pytest.mark.parametrize("lag", [1, 3])
def test_termination_absorbs_and_each_action_has_its_own_operator(lag):
    model = fitted(Decay(300, push=2.0, hazard=0.2), updates=1, lag=lag)
    assert model.value([[2.0]], 0.9, cost=True).item() == pytest.approx(1 / (1 - 0.9 * 0.8), rel=0.05)
    future = model.predict(np.full((1, 2, 1), 2.0), [[0, 1], [0, 1]])
    torch.testing.assert_close(future.obs[..., 0], torch.tensor([[1.6, 3.6], [1.28, 4.88]]), atol=0.15, rtol=0)
    torch.testing.assert_close(future.continuation, torch.full((2, 2), 0.8), atol=0.04, rtol=0)


def test_fit_on_a_dataset_resume_and_report(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert main(["record", "expert", "--env", "rollhouse/Pendulum-v1", "--episodes", "2", "--out", "a-v0"]) == 0
    settings = {"dataset": "a-v0", "updates": 2, "minibatch_size": 64, "operator_samples": 300, "progress": False}
    whole = rollhouse.fit("dpnets", out=tmp_path / "whole", steps=2048, **settings)
    parts = rollhouse.resume(rollhouse.fit("dpnets", out=tmp_path / "parts", steps=1024, **settings), 2048)
    model = rollhouse.load_model(parts)
    assert model.operator.equal(rollhouse.load_model(whole).operator)
    assert main(["report", str(parts.path)]) == 0
    page = (parts.path / "report.html").read_text()
    assert "Slow modes" in page and "could not" not in page
    with pytest.raises(InputError, match=r"should have \(episodes, 3\)"):
        model.forecast([1.0, 0.0, 0.0], 2)
    with pytest.raises(InputError, match="gamma must be from 0 to below"):
        model.value([[1.0, 0.0, 0.0]], 1.0)


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        ("rollhouse/Pendulum-v1", {"wrap": ["task-sequence:size=600"]}, "up to 512 numbers"),
        ("rollhouse/Pendulum-v1", {"ema": True}, "does not apply to DPNet"),
        ("rollhouse/Pendulum-v1", {"sde": "torch:sin"}, "must map states"),
        ("rollhouse/Pendulum-v1", {"lag": 9, "env_kwargs": {"max_episode_steps": 5}}, "shorter than the lag"),
    ],
)
def test_a_mistake_is_named(env, settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        rollhouse.fit("dpnets", env, out=tmp_path, progress=False, **settings)

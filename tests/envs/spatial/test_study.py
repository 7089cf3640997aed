import numpy as np
import pytest
import torch

import rollhouse
from rollhouse.envs.spatial import BASELINES, Logged, estimate, graph
from rollhouse.envs.spatial.env import SpatialTreatment
from rollhouse.envs.spatial.study import mean_effect
from rollhouse.errors import InputError


def joined(pairs, count):
    return graph.neighbour_graph(np.zeros((count, 2)), pairs)


def logs(covariates, level, outcome, points=None):
    points = np.arange(2.0 * len(level)).reshape(-1, 2) if points is None else points
    names, near = tuple(map(str, range(covariates.shape[1]))), graph.neighbour_graph(points, min(6, len(level) - 1))
    return Logged(names, covariates, points, near, np.array([0.0, 1.0]), np.asarray(level, int), outcome)


def test_morans_i_of_a_path_and_of_a_checkerboard():
    assert graph.morans_i(np.arange(1.0, 5), joined([(0, 1), (1, 2), (2, 3)], 4)) == pytest.approx(1 / 3)
    assert graph.morans_i(np.array([1.0, 0, 0, 1]), joined([(0, 1), (0, 2), (1, 3), (2, 3)], 4)) == pytest.approx(-1)


def test_hiding_the_confounder_biases_least_squares():
    a, u = np.array([0, 0, 1, 1]), np.array([[0.0], [1], [1], [2]])
    effects = [mean_effect(estimate("ols", logs(shown, a, 2 * a + 3 * u[:, 0]))) for shown in (u, u[:, :0])]
    assert effects == pytest.approx([2, 5])


@pytest.mark.parametrize("rho", [0.7, -0.4])
def test_the_noise_has_the_inverse_of_its_precision_as_covariance(rho):
    edges = joined([(0, 1), (1, 2), (2, 3), (0, 2)], 4)
    factor = np.stack([graph.correlated_noise(edges, rho, white) for white in np.eye(8)], 1)
    assert factor @ factor.T == pytest.approx(np.linalg.inv(np.diag(edges.sum(1)) - rho * edges.toarray()))


def test_no_training_site_neighbours_a_validation_site():
    edges = graph.neighbour_graph(np.random.default_rng(0).random((200, 2)), 4)
    training, validation = graph.spatial_split(edges, np.random.default_rng(0))
    assert training.sum() > 50 and validation.sum() > 6 and not edges.toarray()[training][:, validation].any()


@pytest.mark.parametrize("baseline", BASELINES)
def test_each_baseline_finds_an_effect_that_nothing_hides(baseline):
    generator = np.random.default_rng(0)
    covariates, points = generator.normal(size=(2, 200, 2))
    level = covariates[:, 0] + generator.normal(size=200) > 0
    outcome = level + covariates[:, 0] / 2 + generator.normal(size=200) / 10
    assert mean_effect(estimate(baseline, logs(covariates, level, outcome, points))) == pytest.approx(1, abs=0.2)


def test_spatial_plus_removes_a_smooth_confounder():
    generator = np.random.default_rng(0)
    points = generator.uniform(-2, 2, (400, 2))
    hidden = np.sin(2 * points[:, 0]) + np.cos(2 * points[:, 1])
    level = hidden + generator.normal(size=400) > 0
    logged = logs(np.empty((400, 0)), level, level + hidden, points)
    plain, plus = (mean_effect(estimate(name, logged)) for name in ("ols", "spatial+"))
    assert plain > 1.8 and plus == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("table", "levels", "sites"), [("tokyo", 2, 262), ("georgia", 5, 159), ("baltim", 2, 211)])
def test_a_study_of_a_real_table(table, levels, sites):
    study = SpatialTreatment(table=f"libpysal:{table}", levels=levels).study
    truth, logged = study.counterfactuals, study.logged
    assert truth.shape == (sites, levels) and not set(logged.names) & set(study.smoothness)
    assert (truth[range(sites), logged.level] == logged.outcome).all()
    assert set(study.evaluate(truth).values()) == {0}
    shifted = study.evaluate(truth + logged.doses / 2)
    assert [shifted[name] for name in ("ate", "erf", "ite")] == pytest.approx([0.5, *[logged.doses.mean() / 2] * 2])
    other = SpatialTreatment(table=f"libpysal:{table}", levels=levels, noise_seed=1).study.counterfactuals
    assert np.ptp(other - truth, axis=1).max() < 1e-12 < np.ptp(other - truth)  # one noise for all of a site's doses


def test_the_env_pays_the_counterfactual_less_the_price():
    env = SpatialTreatment(262, price=0.2, minimize=True)
    assert env.study.smoothness == {"OWNH": pytest.approx(0.71, abs=0.03)} and env.study.confounding["ate"] > 0
    env.autoreset = False
    env.reset(task=torch.arange(262))
    best = env.expert_action()
    assert env.step(torch.ones_like(best)).reward.numpy() == pytest.approx(-env.study.counterfactuals[:, 1] - 0.2, 1e-5)
    env.reset(task=torch.arange(262))
    assert not env.step(best).extras["regret"].any()


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"hide": ["OWN"]}, "did you mean 'OWNH'"),
        ({"table": "libpysal:tokio"}, "did you mean"),
        ({"table": "mine.csv"}, "name the columns"),
        ({"covariates": ["UNEMP"]}, "given twice"),
        ({"levels": 1}, "levels must be"),
        ({"neighbours": 200}, "fewer neighbours"),
        ({"neighbours": [[0, 1]]}, "row 2 has none"),
    ],
)
def test_a_mistake_is_named(kwargs, cause):
    with pytest.raises(InputError, match=cause):
        rollhouse.make("rollhouse/SpatialTreatment-v0", device="cpu", **kwargs)

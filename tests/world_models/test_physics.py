import json
import math

import numpy as np
import pytest
import torch

import rollhouse
from rollhouse.cli import main
from rollhouse.envs.burgers import CELLS, VISCOSITY, Burgers, BurgersControl
from rollhouse.errors import InputError
from rollhouse.world_models.physics.equation import with_fields
from rollhouse.world_models.physics.planning import improve_plan
from rollhouse.world_models.physics.solver import Constraints, solve

ENV = "rollhouse/BurgersControl-v0"
SMALL = {"horizon": 4, "width": 16, "dilations": [1, 2], "basis_size": 4, "points": 32, "progress": False}
SMALL |= {"steps": 1024, "anneal_steps": 2048, "updates": 25, "learning_rate": 0.01}


class Heat(Burgers):
    def rate(self, u, u_x, u_xx):
        return 10 * VISCOSITY * u_xx


def heat_basis(x, t):
    """u_t, u, u_x and u_xx of two decaying waves, and of xt."""
    columns = []
    for k in (math.pi, 2 * math.pi):
        decay = (-0.1 * k**2 * t).exp()
        wave = decay * (k * x).sin()
        columns.append([-0.1 * k**2 * wave, wave, k * decay * (k * x).cos(), -(k**2) * wave])
    return torch.stack([torch.stack(column, -1) for column in [*columns, [x, x * t, t, 0 * x]]], -1)


@pytest.mark.parametrize("experts", [1, 4])
def test_every_expert_finds_the_exact_solution_of_the_heat_equation(experts):
    shares, times = torch.rand(2, experts, 20, generator=torch.Generator().manual_seed(0)).double()
    terms = heat_basis((torch.arange(experts).unsqueeze(1) + shares) / experts, times)
    line = torch.linspace(0, 1, 9).double()
    rows = heat_basis(torch.cat([line, 0 * line, 0 * line + 1]), torch.cat([0 * line, line, line]))[:, 1]
    known = torch.cat([2 * (math.pi * line).sin() - (2 * math.pi * line).sin(), 0 * line, 0 * line])
    problem = Constraints(
        lambda u, u_x, u_xx: 0.1 * u_xx, terms, 0 * times, rows.expand(experts, -1, -1), known, ridge=0
    )
    weights = solve(problem, torch.zeros(experts, 3).double(), tolerance=1e-12)
    torch.testing.assert_close(weights, torch.tensor([2.0, -1, 0]).double().expand(experts, -1))


def test_the_implicit_gradient_is_right_where_a_nonlinear_residual_remains():
    generator, shapes = torch.Generator().manual_seed(0), [(2, 4, 4, 2), (2, 4), (2, 3, 2), (2, 3)]
    parts = [torch.randn(shape, generator=generator).double().requires_grad_() for shape in shapes]

    def weights(*parts):
        return solve(Constraints(Burgers().rate, *parts, scale=0.3), torch.zeros(2, 2).double(), 200, 1e-12)

    assert Constraints(Burgers().rate, *parts, scale=0.3).residuals(weights(*parts)).norm(dim=1).min() > 0.1
    assert torch.autograd.gradcheck(weights, parts, eps=1e-5, atol=1e-5, fast_mode=True)


def test_the_env_follows_the_cole_hopf_solution():
    angle = math.tau * (torch.arange(CELLS) + 0.5) / CELLS

    def exact(time):
        decay = 0.8 * math.exp(-VISCOSITY * math.tau**2 * time)
        return 2 * VISCOSITY * math.tau * decay * angle.sin() / (1 + decay * angle.cos())

    u = exact(0)
    for _ in range(20):
        u = Burgers().advance(u, torch.zeros(4))
    torch.testing.assert_close(u, exact(0.5), atol=1e-3, rtol=0)


def test_the_env_stays_in_bounds_under_the_hardest_push():
    env = BurgersControl(2, max_episode_steps=400)
    env.reset()
    for _ in range(300):
        obs = env.step(torch.tensor([[9.0, 9, 9, 9], [1, -1, 1, -1]])).obs
    assert all(env.observation_space.contains(row.numpy()) for row in obs)
    assert obs[:, 0].diff(n=2).abs().max() < 1  # and has not broken into a sawtooth


def test_planning_through_the_simulator_beats_the_expert():
    env, equation = BurgersControl(6), Burgers()
    obs = env.reset().obs

    def foresee(u, plan):
        return torch.stack([u := equation.advance(u, actions) for actions in plan])

    plan = improve_plan(foresee, equation, obs, torch.zeros(8, 6, 4), (-torch.ones(4), torch.ones(4)), 15)
    planned = equation.reward(with_fields(obs, foresee(obs[:, 0], plan)), plan).sum()
    assert plan.abs().max() <= 1
    assert planned > sum(env.step(env.expert_action()).reward.sum() for _ in range(8))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return rollhouse.fit("hard-constraint-moe", ENV, out=tmp_path_factory.mktemp("moe"), **SMALL)


def test_it_learns_the_simulator_from_the_equation_alone(run):
    env, model = BurgersControl(8, seed=99), rollhouse.load_model(run)
    start, steps = env.reset().obs, []
    for _ in range(6):  # beyond the horizon
        steps.append((action := env.expert_action(), (step := env.step(action)).obs, step.reward))
    actions, real, rewards = map(torch.stack, zip(*steps, strict=True))
    future = model.predict(start[None], actions)
    assert (future.obs - real).norm() < 0.15 * (start - real).norm()
    torch.testing.assert_close(future.reward, rewards, atol=0.01, rtol=0)


def test_a_wrong_equation_shows_in_the_logged_error(run, tmp_path, monkeypatch):
    monkeypatch.setattr("rollhouse.methods.hard_constraint_moe.fit.resolve", lambda _: Heat)
    wrong = rollhouse.fit("hard-constraint-moe", ENV, out=tmp_path, equation="mine:Heat", experts=0, **SMALL)
    assert wrong.metrics()[-1]["model/error"] > 3 * run.metrics()[-1]["model/error"]


def test_a_fitted_run_acts_by_planning_and_reports(run, capsys):
    flags = ["--env", ENV, "--env-kwargs", '{"max_episode_steps": 12}', "--episodes", "4", "--json"]
    returns = []
    for source in ([str(run.path), "--policy-kwargs", '{"plan_iterations": 5}'], ["random"]):
        assert main(["eval", *source, *flags]) == 0
        returns.append(json.loads(capsys.readouterr().out)["return_mean"])
    assert returns[0] > 0.7 * returns[1]
    assert rollhouse.load(run, plan_iterations=1).act(np.zeros((2, CELLS), np.float32)).shape == (4,)
    assert main(["report", str(run.path)]) == 0
    assert "could not" not in (run.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        ("rollhouse/Pendulum-v1", {}, "name it with --equation"),
        ("rollhouse/Roundabout-v0", {"equation": "burgers"}, "doesn't take the env's actions"),
        (ENV, {"equation": "burger"}, "did you mean 'burgers'"),
        (ENV, {"equation": "rollhouse.world_models.physics:Equation"}, "lacks forcing and rate and reward"),
        (ENV, {"experts": 65}, "more experts than the 64 cells"),
    ],
)
def test_a_mistake_is_named(env, settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        rollhouse.fit("hard-constraint-moe", env, out=tmp_path, progress=False, **settings)

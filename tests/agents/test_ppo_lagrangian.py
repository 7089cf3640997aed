import pytest
from costly_envs import Heater, Hover, Runner
from known_envs import Toll
from learners import learn, learner
from toy_envs import Relay

import rollhouse
from rollhouse.agents.ppo.lagrangian import PPOLagrangian
from rollhouse.errors import InputError
from rollhouse.training.evaluator import run_episodes, summarise

QUICK = {"hidden_sizes": (16,), "learning_rate": 5e-3, "epochs": 1, "minibatch_size": 512, "gamma": 0.0}
QUICK |= {"normalize_advantages": False}


@pytest.mark.parametrize(("price", "limit", "spent"), [(1000, 2000, 2000), (1, 20, 8)])
def test_it_spends_the_limit_and_no_more_in_any_unit(price, limit, spent):
    agent, collector = learner(PPOLagrangian, Toll(64, price=price), **QUICK, cost_limit=limit, entropy_weight=0.03)
    learn(agent, collector, 100)
    collector.statistics.drain()
    learn(agent, collector, 100)
    assert collector.statistics.drain()["cost"] == pytest.approx(spent, rel=0.2)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("env", "kwargs", "limit", "updates", "least_return"),
    [
        (Hover, {}, 3, 14, 15),
        slow(Hover, {"price": 1e-4}, 3e-4, 49, 18),
        slow(Hover, {"discrete": True, "length": 200, "price": 1e4}, 1e5, 49, 75),
        slow(Hover, {"length": 1000}, 25, 49, 350),
        slow(Heater, {}, 270, 49, 8),
        slow(Runner, {"length": 200, "price": 100.0}, 300, 49, 85),
    ],
)
def test_the_default_gains_keep_the_limit_and_most_of_the_return(env, kwargs, limit, updates, least_return):
    agent, collector = learner(PPOLagrangian, env(16, **kwargs), rollout_steps=128, cost_limit=limit)
    learn(agent, collector, updates)
    summary = summarise(run_episodes(env(256, **kwargs), agent.policy, 256))
    assert summary["cost_mean"] <= limit and summary["return_mean"] > least_return


def test_the_plain_multiplier_only_sums_the_excess():
    agent, collector = learner(PPOLagrangian, Toll(64), **QUICK, cost_limit=0, multiplier="plain")
    assert learn(agent, collector, 4)["cost/multiplier"] == agent.multiplier.integral > 0
    assert learn(agent, collector, 60)["cost/estimate"] < 1


def test_a_team_gets_a_central_cost_critic():
    agent, collector = learner(PPOLagrangian, Relay(32), **QUICK | {"cost_limit": 100, "epochs": 3})
    assert learn(agent, collector, 1)["loss/cost_value"] > 2 * learn(agent, collector, 15)["loss/cost_value"]


def test_an_env_without_costs_is_refused_before_a_run_is_made(tmp_path):
    with pytest.raises(InputError, match="needs an env that reports a cost"):
        rollhouse.train("ppo-lag", "rollhouse/CartPole-v1", out=tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()

import pytest
import torch
from gymnasium import spaces
from learners import learn
from tiny_mdps import TwoStates

import rollhouse
from rollhouse.agents.fedsarsa.agent import FedSARSA
from rollhouse.agents.fedsarsa.returns import client_returns
from rollhouse.cli import main
from rollhouse.engine.rollout import Collector
from rollhouse.engine.spec import EnvSpec
from rollhouse.envs.federated.continuous_mdp import ContinuousMDP
from rollhouse.envs.federated.random_mdp import RandomMDP
from rollhouse.errors import InputError, TrainingError


def clients(env, **settings):
    defaults = {"env": "tiny_mdps:TwoStates", "features": "one-hot", "gamma": 0.5, "rollout_steps": 8}
    defaults |= {"temperature": 1.0}
    config = FedSARSA.Config(num_envs=env.num_envs, **defaults | settings)
    agent = FedSARSA(config, FedSARSA.build_policy(config, EnvSpec.of(env)), env)
    return agent, Collector(agent.env, agent, config.rollout_steps, seed=0)


def learned(env, rounds, **settings):
    agent, collector = clients(env, **settings)
    learn(agent, collector, rounds)
    return agent.policy.weights.detach()


def test_one_local_step():
    agent, collector = clients(TwoStates(to_second=[1.0]), rollout_steps=1)
    agent.local[0] = torch.tensor([1.0, 2.0])
    assert collector.collect()["error"].item() == 1
    assert agent.local[0].tolist() == pytest.approx([1.1, 2])


def test_the_server_averages_and_then_projects():
    agent, collector = clients(TwoStates(2), radius=2.5)
    rollout = collector.collect()
    agent.local.copy_(torch.tensor([[6.0, 0.0], [0.0, 8.0]]))
    agent.update(rollout, 0)
    assert [agent.policy.weights.tolist(), *agent.local.tolist()] == [[1.5, 2]] * 3


def test_the_action_in_the_update_is_the_one_taken_next_even_across_an_averaging():
    agent, collector = clients(TwoStates(64, to_second=[0.0, 1.0]), rollout_steps=1)
    rollout = collector.collect()
    agent.update(rollout, 0)
    promised = rollout.last_memory["action"].clone()
    assert collector.collect().last_step.obs.equal(promised) and 0 < promised.sum() < 64


def test_a_decaying_step_gives_the_weighted_mean_of_the_servers_weights():
    agent, collector = clients(TwoStates(), decay_steps=5, rollout_steps=1, gamma=0.0)
    servers, value = [], 0.0
    for step in range(6):
        agent.update(collector.collect(), step)
        servers.append(value := value + 0.1 * 5 / (5 + step) * (1 - value))
    mean = sum((6 + step) * value for step, value in enumerate(servers)) / sum(range(6, 12))
    assert [agent.server[0].item(), agent.policy.weights[0].item()] == pytest.approx([value, mean])


@pytest.mark.parametrize("compression", [{}, {"compress": 0.25, "participation": 0.8}])
def test_it_reaches_the_fixed_point_of_its_own_policy(compression):
    env = TwoStates(500, to_second=[0.1, 0.8], rewards=[0.0, 1.0])
    found = learned(env, 400, rollout_steps=1, learning_rate=0.2, **compression)
    assert found.tolist() == pytest.approx([0.305316, 0.655316, 1.305316, 1.655316], abs=0.02)


def test_the_variance_falls_with_the_clients():
    # With one state the update is linear, so the mean of four lone clients is a federation of four.
    agent, collector = clients(TwoStates(20_000, rewards=[0.0, 0.0], noise=1.0), federate=False, rollout_steps=50)
    learn(agent, collector, 2)
    assert agent.own[:, 0].var() == pytest.approx(0.102564, rel=0.04)
    assert agent.own[:, 0].view(-1, 4).mean(1).var() == pytest.approx(0.102564 / 4, rel=0.06)
    together = learned(TwoStates(4, rewards=[0.0, 0.0], noise=1.0), 10, rollout_steps=10)
    assert together[0] == pytest.approx(agent.own[:4, 0].mean().item(), abs=1e-5)


@pytest.mark.parametrize("local_steps", [1, 20])
def test_different_rewards_meet_in_the_middle(local_steps):
    vary = {"rewards": [[1.0, 0.0], [3.0, 0.0]]}
    found = learned(TwoStates(2), 60 // local_steps, rollout_steps=local_steps, learning_rate=0.5, vary=vary)
    assert found[0] == pytest.approx(4, abs=1e-4)


@pytest.mark.parametrize(("local_steps", "limit"), [(1, 1.515152), (100, 1.412462)])
def test_long_local_runs_drift(local_steps, limit):
    settings = {"features": "tiny_mdps:in_first", "vary": {"to_second": [[0.8], [0.2]]}, "rollout_steps": local_steps}
    # The limits are those of expected updates, which sampled ones miss by a little at this step size.
    assert learned(TwoStates(4000), 300 // local_steps, **settings).item() == pytest.approx(limit, abs=0.035)


def test_a_time_limit_is_not_an_end():
    assert learned(TwoStates(max_episode_steps=2), 8, learning_rate=0.5)[0] == pytest.approx(2, abs=1e-4)


def test_continuous_actions_reach_their_fixed_point():
    env = ContinuousMDP(100)
    found = learned(env, 400, features="linear", learning_rate=1.0, rollout_steps=1, candidates=50)
    assert found.tolist() == pytest.approx(env.fixed_point(0.5, 1.0).tolist(), abs=0.04)


def test_a_family_reaches_its_federations_fixed_point():
    env = RandomMDP(200, states=6, kernel_spread=1.0, reward_spread=1.0)
    settings = {"classes": 2, "gamma": 0.2, "temperature": 100.0, "learning_rate": 0.05, "rollout_steps": 2}
    found, shared, nominal = learned(env, 250, **settings), *(env.fixed_point(0.2, 100, 2, range(n)) for n in (200, 1))
    assert (found - shared).norm() < (found - nominal).norm() / 4


def test_bounds_may_be_far_apart():
    wide = spaces.Box(0, 4e6, (1,))
    FedSARSA.check_spec(spec := EnvSpec(wide, wide))
    policy = FedSARSA.build_policy(FedSARSA.Config(features="one-hot", bins=2, bounds=(0, 4e6)), spec)
    positions, _ = policy.features(torch.tensor([[1e6], [3e6]]), torch.tensor([[[1e6], [3e6]]]))
    assert positions.flatten().tolist() == [0, 1, 2, 3]


def test_masks_hold():
    agent, _ = clients(TwoStates(500, to_second=[0.0] * 3))
    mask = torch.tensor([False, True, False]).expand(500, -1)
    assert (agent.policy.choose(agent.local, agent.env.reset().obs, mask, torch.arange(500)).action == 1).all()


def test_the_report_shows_each_gymnasium_client_under_both_policies(tmp_path):
    vary = {"unwrapped.theta_threshold_radians": [1e-9, 10.0], "max_episode_steps": [9, 7]}
    settings = {"num_envs": 2, "steps": 20, "vary": vary, "eval_episodes": 0, "env_kwargs": {"max_episode_steps": 5}}
    run = rollhouse.train("fedsarsa", "CartPole-v1", out=tmp_path, progress=False, **settings)
    assert {name: returns.tolist() for name, returns in client_returns(run, 1).items()} == {
        "shared": [1, 7],
        "own": [1, 7],
    }
    assert main(["report", str(tmp_path), "--episodes", "1", "--clips", "0"]) == 0
    assert "Own policy" in (tmp_path / "report.html").read_text()


def test_a_client_that_learned_alone_plays_its_own_policy(tmp_path):
    settings = {"vary": {"rewards": [[3.0, 0.0], [0.0, 1.0]]}, "federate": False, "gamma": 0.5, "eval_episodes": 0}
    kwargs = {"to_second": [0.0, 1.0], "max_episode_steps": 10}
    run = rollhouse.train(
        "fedsarsa", "tiny_mdps:TwoStates", env_kwargs=kwargs, num_envs=2, steps=400, out=tmp_path, **settings
    )
    assert {name: returns.tolist() for name, returns in client_returns(run, 1).items()} == {
        "shared": [30, 0],
        "own": [30, 9],
    }


def test_divergence_is_reported(tmp_path):
    with pytest.raises(TrainingError, match="so training stopped"):
        rollhouse.train("fedsarsa", "tiny_mdps:TwoStates", learning_rate=1e20, eval_episodes=0, out=tmp_path)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"bounds": []}, r"\[1, 3\] are unbounded"),
        ("CartPole-v1", {"bounds": [0, 1]}, "each of 4"),
        ("CartPole-v1", {"bins": 100}, "over 4,194,304 features"),
        ("CartPole-v1", {"vary": {"unwrapped.lenght": [1]}}, "did you mean 'length'"),
        ("CartPole-v1", {"vary": {"length": [1]}}, "argument"),
        ("CartPole-v1", {"vary": {"max_episode_steps": 5}}, "a list of 1 to 10"),
        ("rollhouse/Pendulum-v1", {"vary": {"unwrapped.g": [1]}}, "only in outside envs"),
        ("rollhouse/RandomMDP-v0", {"vary": {"states": [5, 6]}}, "same spaces"),
        ("rollhouse/RandomMDP-v0", {"features": "tiny_mdps:flat"}, r"must return a tensor \[B, d\]"),
        ("rollhouse/RandomMDP-v0", {"features": "tile"}, "did you mean 'tiles'"),
        ("rollhouse/RandomMDP-v0", {"federate": False, "compress": 0.1}, "send nothing"),
    ],
)
def test_mistakes_leave_no_run(env, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        rollhouse.train("fedsarsa", env, out=tmp_path / "run", eval_episodes=0, **settings)
    assert not (tmp_path / "run").exists()

import pytest
import torch
from known_envs import ANSWERS, Constant, Signal
from learners import learn, learner
from toy_envs import Corridor, Relay

import rollhouse
from rollhouse.agents.bc.agent import BC
from rollhouse.agents.bc.demonstrations import load_demonstrations
from rollhouse.cli import main
from rollhouse.engine.tensors import section
from rollhouse.errors import InputError
from rollhouse.training.evaluator import run_episodes, summarise

QUICK = {"hidden_sizes": (32,), "learning_rate": 1e-2, "updates": 20, "minibatch_size": 64, "handover_steps": 500}


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))

    def record(env, episodes, *options):
        arguments = ["expert", "--env", env, "--out", "tests/expert-v0", "--episodes", str(episodes), *options]
        assert main(["record", *arguments]) == 0
        return "tests/expert-v0"

    return record


@pytest.mark.parametrize("answer", ANSWERS)
def test_imitates_every_kind_of_action(answer):
    """The Box expert acts exactly at its bounds."""
    agent, collector = learner(BC, Signal(16, answer=answer), anneal_steps=1000, **QUICK)
    assert learn(agent, collector, 8)["loss/imitation"].isfinite()
    assert summarise(run_episodes(Signal(10, answer=answer), agent.policy, 40))["success_rate"] == 1


def test_a_recurrent_policy_learns_to_remember():
    settings = {"recurrent": True, "memory_size": 16, "sequence_steps": 6, "expert_share": 0, "handover_steps": 0}
    agent, collector = learner(BC, Signal(16, sign="binary", delay=3), **QUICK | settings)
    learn(agent, collector, 5)
    assert summarise(run_episodes(Signal(10, sign="binary", delay=3), agent.policy, 40))["success_rate"] == 1


@pytest.mark.parametrize("share", [0.0, 1.0])
def test_labels_are_the_experts_whoever_drives(share):
    _agent, collector = learner(BC, Signal(64, sign="discrete"), expert_share=share, handover_steps=0)
    rollout = collector.collect()
    assert rollout["choice"][..., 0].equal(2 * rollout["input.features"][..., 1].long())
    assert (rollout["success"].float().mean() > 0.6) == bool(share)


def test_the_expert_hands_over_on_schedule():
    agent, collector = learner(BC, Signal(8), **QUICK | {"handover_steps": 128, "expert_share": 0.2, "updates": 1})
    shares = [agent.update(collector.collect(), steps)["policy/expert_share"] for steps in (0, 64, 128, 192)]
    assert shares == pytest.approx([1, 0.6, 0.2, 0.2]) and agent.expert_share.item() == pytest.approx(0.2)


def test_imitates_a_team():
    agent, collector = learner(BC, Relay(16), anneal_steps=600, **QUICK)
    learn(agent, collector, 5)
    actions = agent.policy.act(Relay(8).reset(), {}, torch.arange(8), greedy=True).action
    torch.testing.assert_close(actions[..., 0], torch.ones(8, 3), atol=0.1, rtol=0)


def test_an_env_without_an_expert_is_refused():
    with pytest.raises(InputError, match="Constant has no expert"):
        learner(BC, Constant(2))


def test_learns_from_a_dataset_alone(datasets, tmp_path):
    dataset = datasets("rollhouse/CartPole-v1", 10, "--env-kwargs", '{"max_episode_steps": 100}')
    run = rollhouse.train("bc", env="CartPole-v1", dataset=dataset, steps=20_000, out=tmp_path / "run", progress=False)
    assert run.metrics()[-1]["eval/return"] > 300
    assert "train/return" not in run.metrics()[-1]


def test_held_out_episodes_are_whole_and_never_learned_from(datasets):
    dataset = datasets("rollhouse/Orbit-v0", 10, "--env-kwargs", '{"max_episode_steps": 20}')
    agent, collector = learner(BC, rollhouse.make("rollhouse/Orbit-v0", 1), dataset=dataset, held_out=0.2, **QUICK)
    # The expert keeps its radius, so that tells episodes apart.
    kept, held = (
        {*source.fields["input.numbers"].norm(dim=-1).mul(1e4).round().flatten().tolist()} for source in agent._sources
    )
    assert (len(kept), len(held), kept & held) == (8, 2, set())
    assert agent.policy.encoder.normalizer.count == 8 * 20

    before = agent.validate()
    assert before == agent.validate()
    agent.update(collector.empty(), 0)
    assert all(agent.validate()[name] < before[name] for name in ("loss", "squared_error"))


def test_a_dataset_and_a_rollout_give_the_network_the_same_inputs(datasets):
    """So pixels are scaled once either way, and the last action is shifted alike."""
    agent, collector = learner(BC, Corridor(64), recurrent=True, expert_share=1.0)
    stored = load_demonstrations(datasets("toy_envs:Corridor", 6), agent.policy, agent.env, 4)[0].fields
    live = collector.collect().fields

    def distinct_steps(fields):
        inputs = section("input", fields) | {"choice": fields["choice"], "mask": fields["action_mask"]}
        rows = torch.cat([inputs[name].flatten(0, 1).flatten(1).float() for name in sorted(inputs)], 1)
        return {row.numpy().tobytes() for row in rows}

    assert len(distinct_steps(stored)) > 5 and distinct_steps(stored) <= distinct_steps(live)


def test_a_dataset_of_another_env_is_refused(datasets):
    with pytest.raises(InputError, match=r"doesn't fit the env: .*shape"):
        learner(BC, rollhouse.make("rollhouse/Pendulum-v1", 2), dataset=datasets("rollhouse/CartPole-v1", 1))


def test_learns_to_follow_instructions():
    kwargs = {"rgb": False, "symbolic": True, "families": ["navigation", "open_fridge"]}
    settings = {"recurrent": True, "memory_size": 16, "activation": "relu", "sequence_steps": 4, "expert": "search"}
    agent, collector = learner(BC, rollhouse.make("LangRearrange-v0", 64, "cpu", **kwargs), **QUICK | settings)
    learn(agent, collector, 8)
    env = rollhouse.make("LangRearrange-v0", 50, "cpu", max_episode_steps=2, **kwargs)
    assert summarise(run_episodes(env, agent.policy, 100))["success_rate"] > 0.9

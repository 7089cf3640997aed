from collections import deque, namedtuple

import numpy as np
import pytest
import torch
from user_agents import Hoarder

import rollhouse
from rollhouse.api.registry import AGENTS, MODELS, agent_class
from rollhouse.engine import state
from rollhouse.errors import InputError

SHORT = {"num_envs": 2, "rollout_steps": 4, "eval_episodes": 0, "progress": False}


def stored(run):
    return run.checkpoints.read("step", with_states=True).states[0]


def test_containers_of_tensors_resume_as_they_were(tmp_path):
    whole = rollhouse.train("user_agents:Hoarder", "rollhouse/CartPole-v1", steps=48, out=tmp_path / "whole", **SHORT)
    halves = rollhouse.train("user_agents:Hoarder", "rollhouse/CartPole-v1", steps=24, out=tmp_path / "halves", **SHORT)
    rollhouse.resume(halves, 48, progress=False)
    torch.testing.assert_close(stored(halves), stored(whole), rtol=0, atol=0)
    assert halves.metrics()[-1]["hoard"] == whole.metrics()[-1]["hoard"] > 0
    assert not any("scratch" in name for name in stored(whole))


def test_nesting_types_and_plain_values_survive():
    value = {3: deque([(torch.ones(2), np.float32(2), "a", None)], maxlen=5), "b.c": [np.arange(3), 0.5, {}]}
    loaded = state.load("x", None, state.save("x", value), torch.device("cpu"))
    assert repr(loaded) == repr(value)


class Pile:
    def __init__(self):
        self.items = [torch.zeros(1)]


class Piling(Hoarder):
    def update(self, rollout, steps):
        self.pile = Pile()
        return {}


class Naming(Hoarder):
    def update(self, rollout, steps):
        self.pile = [namedtuple("Transition", "obs")(torch.zeros(1))]
        return {}


@pytest.mark.parametrize(("agent", "kind"), [(Piling, "Pile"), (Naming, "Transition")])
def test_what_cannot_be_stored_is_refused_after_the_first_update(agent, kind, tmp_path, monkeypatch):
    monkeypatch.setattr("user_agents.Own", agent, raising=False)
    with pytest.raises(InputError, match=f"agent's pile, because of a {kind}; give that state_dict"):
        rollhouse.train("user_agents:Own", "rollhouse/CartPole-v1", steps=10**9, out=tmp_path, **SHORT)


def test_a_declaration_is_all_that_is_stored():
    class Declared(Hoarder):
        checkpointed = ("replay", "updates")

    agent, other = (Declared(None, None, rollhouse.make("rollhouse/CartPole-v1")) for _ in range(2))
    agent.updates, agent.cache = 7, torch.ones(1)
    assert {name.partition(".")[0] for name in agent.state_dict()} == {"replay", "updates"}
    other.load_state_dict(agent.state_dict())
    assert other.updates == 7


def test_a_container_that_version_1_left_out_is_named():
    agent = Hoarder(None, None, rollhouse.make("rollhouse/CartPole-v1"))
    with pytest.warns(UserWarning, match="does not hold the agent's replay"):
        agent.load_state_dict({name: value for name, value in agent.state_dict().items() if "replay" not in name})


def test_every_agent_of_ours_declares_its_state():
    assert [name for name in AGENTS | MODELS if "checkpointed" not in vars(agent_class(name))] == []

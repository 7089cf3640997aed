"""The defaults of an agent's hooks, and of its preset."""

import pytest
from learners import learner

import rollhouse
from rollhouse.agents.bc.agent import BC
from rollhouse.api.config import configure


class Recording(BC):
    def observe(self, step, decision):
        return {"final": step.final_obs}


def test_overriding_observe_brings_back_final_observations():
    (plain, _), (_, collector) = (
        learner(kind, rollhouse.make("rollhouse/CartPole-v1", 2, "cpu")) for kind in (BC, Recording)
    )
    assert not plain.env.keep_final
    assert collector.collect()["final"].shape == (8, 2, 4)


@pytest.mark.parametrize(
    ("given", "preset"),
    [({"device": "cuda"}, "gpu"), ({"device": "cpu"}, "cpu"), ({"device": "cuda", "epochs": 2}, "cpu")],
)
def test_cuda_takes_the_gpu_preset_unless_a_hyperparameter_is_given(given, preset):
    given = given | {"env": "rollhouse/Spread-v0"}
    assert configure("ppo", given) == configure("ppo", given, preset)

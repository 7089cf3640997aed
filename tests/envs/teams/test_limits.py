import numpy as np
import pytest
import torch

import rollhouse
from rollhouse.engine.execution import Execution, executing
from rollhouse.errors import InputError


@pytest.mark.parametrize(
    ("name", "count", "kwargs", "cause"),
    [
        ("Spread", 1, {"N": 100_000}, r"N=100,000 and 1 env\(s\) would take at least 1,200.0 GB"),
        ("Spread", 30_000, {"N": 1000}, r"N=1,000 and 30,000 env\(s\) would take at least 2,880.0 GB"),
        ("Evacuation", 30_000, {"agents": 256}, "256 agents and 30,000 env.* 23.6 GB"),
        ("MatrixGame", 1, {"payoff": np.broadcast_to(1.0, (100,) * 6)}, "1,000,000,000,000 entries .* 8,000.0 GB"),
    ],
)
def test_what_cannot_fit_is_refused_with_its_size(name, count, kwargs, cause, monkeypatch):
    monkeypatch.setattr("rollhouse.engine.memory.free_memory", lambda _: 8 * 10**9)
    with pytest.raises(InputError, match=cause):
        rollhouse.make(f"rollhouse/{name}-v0", count, "cpu", **kwargs)


@pytest.mark.parametrize(("continuous", "illegal"), [(False, 5), (False, -1), (True, torch.nan)])
def test_an_illegal_action_is_refused_off_the_host_too(continuous, illegal):
    with executing(Execution(rehearse=True)):
        env = rollhouse.make("rollhouse/Spread-v0", 3, "cpu", continuous_actions=continuous)
        env.reset()
        actions = torch.zeros(3, 3, 5) if continuous else torch.zeros(3, 3, dtype=torch.int64)
        env.step(actions)
        actions[1, 2] = illegal
        with pytest.raises(InputError, match="env 1 was given an action outside"):
            env.step(actions), env.reset()
    assert env.state["velocity"].isfinite().all()

"""Training through `rollhouse.train`, with a benchmark's own code after each update."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import rollhouse
from benchmarks.harness import Enough
from rollhouse.api.registry import agent_class
from rollhouse.engine.agent import Rollout
from rollhouse.engine.config import Config

Hooked: Any = None  # the agent's class, which `train` finds by this name


def train_hooked(agent: str, config: Config, hook: Callable[[Any, Rollout, int], None]) -> None:
    """`hook` gets the agent, the rollout and the steps before it. It may raise `Enough`. Nothing is evaluated."""
    global Hooked
    base = agent_class(agent)

    def update(self: Any, rollout: Rollout, steps: int) -> Any:
        logged = base.update(self, rollout, steps)
        hook(self, rollout, steps)
        return logged

    Hooked = type(base.__name__, (base,), {"update": update})
    settings: dict[str, Any] = config.to_settings() | {"eval_episodes": 0}
    with tempfile.TemporaryDirectory() as out, suppress(Enough):
        rollhouse.train(f"{__name__}:Hooked", out=out, progress=False, **settings)

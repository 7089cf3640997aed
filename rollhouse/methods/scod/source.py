"""`rollhouse eval` on a hand-over's folder."""

import os
from typing import Any

from rollhouse.api.evaluation import RunSource
from rollhouse.api.loading import LoadedPolicy
from rollhouse.engine.env import BatchedEnv
from rollhouse.errors import unknown_name
from rollhouse.methods.scod.policy import HandOver, HandOverCounter
from rollhouse.methods.scod.stored import POLICY, load_hand_over

OPTIONS = ("budget", "fallback")


class HandOverSource(RunSource):
    """Loads the policy with its rule, and reports the share of steps that it hands over."""

    def __init__(self, name: str, options: dict[str, Any], checkpoint: str, episodes: int | None) -> None:
        for option in options.keys() - OPTIONS:
            raise unknown_name("option of a hand-over:", option, OPTIONS)
        super().__init__(os.path.join(name, POLICY), options, checkpoint, episodes)
        self.name = name

    def load(self, env: BatchedEnv) -> LoadedPolicy:
        loaded = load_hand_over(self.name, env=env, device=env.device, **self.options)
        assert isinstance(loaded.network, HandOver)
        self._counter = HandOverCounter(loaded.network)
        self.callbacks = [self._counter]
        return loaded

    def summary(self) -> dict[str, Any]:
        return {"hand_over_rate": self._counter.rate} | super().summary()

    def notes(self) -> list[str]:
        return [*super().notes(), f"handed over: {self._counter.rate:.1%} of steps"]

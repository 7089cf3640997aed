"""Scoring on the env's own reward, whatever the wrappers make of it for training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from rollhouse.engine.env import BatchedEnv, Step, Wrapper
from rollhouse.envs.wrappers import WRAPPERS, for_evaluation, wrap


def wrap_for_scoring(env: BatchedEnv, specs: Sequence[str]) -> BatchedEnv:
    """`wrap`, with each change to the reward undone, unless its wrapper sets `defines_reward`."""
    for spec in specs:
        if spec.partition(":")[0] in WRAPPERS and for_evaluation([spec]):  # ours, and no reward wrapper
            env = wrap(env, [spec])
            continue
        env = wrap(meter := _Meter(env), [spec])
        # A wrapper that regroups the rows or the agents leaves no reward beneath it to go back to.
        if not getattr(env, "defines_reward", False) and _layout(env) == _layout(meter):
            env = _OwnReward(env, meter)
    return env


def _layout(env: BatchedEnv) -> tuple[int, int]:
    return env.num_envs, len(env.team or ())


class _Transparent(Wrapper):
    """A user's wrapper may read any attribute of the env that it is given in training."""

    def __getattr__(self, name: str) -> Any:
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)


class _Meter(_Transparent):
    """Sums the rewards that pass, since the wrapper above may take several steps for one."""

    total: Tensor | None = None

    def step(self, actions: Tensor, active: Tensor | None = None) -> Step:
        step = self.env.step(actions, active)
        self.total = step.reward.clone() if self.total is None else self.total + step.reward
        return step


class _OwnReward(_Transparent):
    def __init__(self, env: BatchedEnv, meter: _Meter) -> None:
        super().__init__(env)
        self._meter = meter

    def step(self, actions: Tensor, active: Tensor | None = None) -> Step:
        self._meter.total = None
        step = self.env.step(actions, active)
        total = self._meter.total
        return replace(step, reward=step.reward * 0 if total is None else total)

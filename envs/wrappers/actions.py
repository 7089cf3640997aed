"""Wrappers that change the action."""

import math

import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.env import BatchedEnv, Step, Wrapper
from rollhouse.errors import InputError


class ActionScale(Wrapper):
    """Multiply continuous actions by a factor, or by one for each coordinate (action-scale:FACTOR[,FACTOR...])."""

    def __init__(self, env: BatchedEnv, factors: str | float) -> None:
        super().__init__(env)
        if not isinstance(space := env.action_space, spaces.Box) or space.low.dtype.kind != "f":
            raise InputError("action-scale needs continuous actions")
        try:
            numbers = [float(factor) for factor in str(factors).split(",")]
        except ValueError:
            numbers = []
        if len(numbers) not in (1, size := math.prod(space.shape)) or not all(map(math.isfinite, numbers)):
            raise InputError(f"action-scale takes one number, or {size} with commas between them, not {factors!r}")
        self._factors = torch.tensor(numbers, device=env.device).expand(size).reshape(space.shape)
        self._bounds = [torch.tensor(side, dtype=torch.float32, device=env.device) for side in (space.low, space.high)]

    def step(self, actions: Tensor, active: Tensor | None = None) -> Step:
        return self.env.step((actions * self._factors).clamp(*self._bounds).to(actions.dtype), active)

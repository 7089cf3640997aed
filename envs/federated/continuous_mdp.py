"""`rollhouse/ContinuousMDP-v0`: continuous states and actions, with action values that are exactly linear."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.federated.family import MDPFamily
from rollhouse.errors import InputError


class ContinuousMDP(MDPFamily):
    """With s and a in [0, 1], the reward is s + a + an offset, and s′ = κa + (1 − κ)u for a uniform u.

    Clients differ in κ, which is `control`, and in the offset.
    """

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        control: float = 0.5,
        family: int = 0,
        client: int = 0,
        kernel_spread: float = 0.0,
        reward_spread: float = 0.0,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps, family, kernel_spread, reward_spread)
        if not 0 <= control <= 1:
            raise InputError(f"control must be from 0 to 1, not {control!r}")
        self.control = control
        self.observation_space = spaces.Box(0.0, 1.0, (1,), np.float32)
        self.action_space = spaces.Box(0.0, 1.0, (1,), np.float32)
        self.assign(torch.full((num_envs,), client))

    def assign(self, clients: Tensor) -> None:
        self._controls, self._offsets = (values.to(self.device) for values in self._parameters(clients))

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        return {"state": random.uniform(key, 1)}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        action = actions.detach().float().clamp(0, 1)
        reward = (state["state"] + action + self._offsets)[:, 0]
        successor = self._controls * action + (1 - self._controls) * random.uniform(key, 1)
        return {"state": successor.clamp(max=1)}, Outcome(reward, torch.zeros_like(reward, dtype=torch.bool))

    def observe(self, state: Tensors) -> Tensor:
        return state["state"]

    def fixed_point(self, gamma: float, temperature: float, client: int = 0) -> Tensor:
        """The weights `[3]` that `fedsarsa` converges to for one client, with the linear features (1, s, a) / √3."""
        control, offset = map(float, self._parameters(torch.tensor([client])))
        weight = 1 + gamma * control  # of the action
        mean_action = -1 / math.expm1(-weight / temperature) - temperature / weight
        constant = (offset + gamma * ((1 - control) / 2 + weight * mean_action)) / (1 - gamma)
        return math.sqrt(3) * torch.tensor([constant, 1.0, weight], dtype=torch.float64)

    def _parameters(self, clients: Tensor) -> tuple[Tensor, Tensor]:
        controls = (self.control + self.kernel_spread * self._draws(clients, 0, 1)).clamp(0, 1)
        return controls, self.reward_spread * self._draws(clients, 1, 1)

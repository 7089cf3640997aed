"""Noisy systems for DPNets: a shaken pendulum, and a double well whose spectrum is known."""

import math

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from scipy.linalg import eigvalsh_tridiagonal
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import NativeEnv, Outcome
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.classic.pendulum import MAX_SPIN, Pendulum

SHAKE = 0.3  # the deviation of a step's kick to the spin
WELL_STEP, WELL_SUBSTEPS, WELL_EDGE = 0.05, 10, 2.5


class ShakenPendulum(Pendulum):
    """Its expert holds it up for a while, and swings it up again when it has fallen."""

    stochastic = True

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        state, outcome = super().transition(state, actions, key)
        angle, spin = state["physics"].unbind(-1)
        spin = (spin + SHAKE * random.normal(key, 1)[:, 0]).clamp(-MAX_SPIN, MAX_SPIN)
        return {"physics": torch.stack([angle, spin], -1)}, outcome


class DoubleWell(NativeEnv):
    """dX = −V′(X) dt + √2 dW with V = (x² − 1)², from its stationary law. There is nothing to choose."""

    max_episode_steps = 128

    def __init__(self, num_envs: int = 1, device: str | torch.device = "cpu", seed: int = 0) -> None:
        super().__init__(num_envs, device, seed)
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(1)
        self._grid = torch.linspace(-WELL_EDGE, WELL_EDGE, 5000, device=self.device)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        shares = (-_potential(self._grid)).softmax(0).cumsum(0)
        return {"x": self._grid[torch.searchsorted(shares[:-1], random.uniform(key, 1))]}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        x, step = state["x"], WELL_STEP / WELL_SUBSTEPS
        for noise in random.normal(key, WELL_SUBSTEPS).split(1, 1):
            drift, diffusion = well_sde(x)
            x = x + step * drift + math.sqrt(step) * diffusion[..., 0] * noise
        return {"x": x}, Outcome(x[:, 0], torch.zeros_like(key, dtype=torch.bool))

    def observe(self, state: Tensors) -> Tensor:
        return state["x"]


def well_sde(x: Tensor) -> tuple[Tensor, Tensor]:
    return -4 * x * (x.square() - 1), torch.full_like(x, math.sqrt(2)).unsqueeze(-1)


def well_rates(count: int) -> NDArray[np.float64]:
    """The generator's largest eigenvalues after 0, by finite differences in its symmetric form."""
    grid = torch.linspace(-WELL_EDGE, WELL_EDGE, 2000, dtype=torch.float64)
    rises, cell = _potential(grid).diff().numpy(), float(grid[1] - grid[0])
    leaving = np.append(np.exp(-rises / 2), 0) + np.append(0, np.exp(rises / 2))
    return eigvalsh_tridiagonal(-leaving, np.ones(len(rises)))[::-1][1 : count + 1] / cell**2


def _potential(x: Tensor) -> Tensor:
    return (x.square() - 1).square()

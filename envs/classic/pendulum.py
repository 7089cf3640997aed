"""`rollhouse/Pendulum-v1`: Gymnasium's Pendulum-v1 as a batch."""

import math

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.jit import njit
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors, on_host
from rollhouse.envs.base import Frame, SingleExpertEnv
from rollhouse.envs.classic.drawing import Canvas
from rollhouse.errors import InputError

MAX_SPIN, MAX_TORQUE = 8.0, 2.0
TIME_STEP = 0.05
SPIN_COST, TORQUE_COST = 0.1, 0.001


class Pendulum(SingleExpertEnv):
    """Swing a rod of unit mass and length upright with a weak motor, and hold it there. Angle 0 is upright."""

    max_episode_steps = 200
    render_modes = ("rgb_array",)
    stochastic = False

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        g: float = 10.0,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        if not isinstance(g, int | float) or not math.isfinite(g):
            raise InputError(f"g must be a finite number, not {g!r}")
        self.g = float(g)
        high = np.array([1.0, 1.0, MAX_SPIN], np.float32)
        self.observation_space = spaces.Box(-high, high)
        self.action_space = spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,), np.float32)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        angle, spin = random.signed_uniform(key, 2).double().unbind(-1)
        return {"physics": torch.stack([angle * math.pi, spin], -1)}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        if on_host(actions):
            arrays = _advance_kernel(state["physics"].numpy(), actions.detach().numpy(), self.g)
            physics, reward = map(torch.from_numpy, arrays)
        else:
            physics, reward = advance(state["physics"], actions.detach(), self.g)
        return {"physics": physics}, Outcome(reward, torch.zeros_like(reward, dtype=torch.bool))

    def observe(self, state: Tensors) -> Tensor:
        if on_host(state["physics"]):
            return torch.from_numpy(_observe_kernel(state["physics"].numpy()))
        angle, spin = state["physics"].unbind(-1)
        return torch.stack([angle.cos(), angle.sin(), spin], -1).float()

    def _expert_action(self) -> Tensor:
        """Pump or brake until the rod has the energy of standing upright, then hold it by PD control."""
        angle, spin = self.state["physics"].unbind(-1)
        missing_energy = 1.5 * self.g * (1 - angle.cos()) - spin**2 / 2
        pump = torch.where(spin < 0, -missing_energy, missing_energy)
        hold = -10.0 * _from_upright(angle) - 2.0 * spin
        torque = torch.where(angle.cos() > 0.85, hold, pump)
        return torque.clamp(-MAX_TORQUE, MAX_TORQUE).float().unsqueeze(-1)

    def _render(self, index: int) -> Frame:
        angle = float(self.state["physics"][index, 0])
        canvas = Canvas(500, 500, span=3.0)
        canvas.rod((0.0, 0.0), (-math.sin(angle), math.cos(angle)), 0.2)
        return canvas.pixels()


def advance(physics: Tensor, actions: Tensor, g: float) -> tuple[Tensor, Tensor]:
    """One semi-implicit Euler step of `[rows, (angle, spin)]`, and the reward, which scores the state before it."""
    angle, spin = physics.unbind(-1)
    torque = actions[:, 0].float().clamp(-MAX_TORQUE, MAX_TORQUE)  # Gymnasium rounds `3 * torque` to float32 too
    cost = _from_upright(angle) ** 2 + SPIN_COST * spin**2 + TORQUE_COST * torque**2
    spin = (spin + (1.5 * g * angle.sin() + 3 * torque) * TIME_STEP).clamp(-MAX_SPIN, MAX_SPIN)
    return torch.stack([angle + spin * TIME_STEP, spin], -1), -cost.float()


def _from_upright(angle: Tensor) -> Tensor:
    return (angle + math.pi) % math.tau - math.pi


@njit(error_model="numpy")
def _advance_kernel(
    physics: NDArray[np.float64], actions: NDArray[np.float32], g: float
) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    after, reward = np.empty(physics.shape), np.empty(len(physics), np.float32)
    for row in range(len(physics)):
        angle, spin = physics[row, 0], physics[row, 1]
        torque = np.minimum(np.maximum(np.float64(actions[row, 0]), -MAX_TORQUE), MAX_TORQUE)
        reward[row] = -(((angle + math.pi) % math.tau - math.pi) ** 2 + SPIN_COST * spin**2 + TORQUE_COST * torque**2)
        spin += (1.5 * g * math.sin(angle) + np.float32(3 * torque)) * TIME_STEP
        spin = np.minimum(np.maximum(spin, -MAX_SPIN), MAX_SPIN)
        after[row, 0], after[row, 1] = angle + spin * TIME_STEP, spin
    return after, reward


@njit()
def _observe_kernel(physics: NDArray[np.float64]) -> NDArray[np.float32]:
    obs = np.empty((len(physics), 3), np.float32)
    for row in range(len(physics)):
        obs[row, 0], obs[row, 1], obs[row, 2] = math.cos(physics[row, 0]), math.sin(physics[row, 0]), physics[row, 1]
    return obs

"""`rollhouse/CartPole-v1`: Gymnasium's CartPole-v1 as a batch."""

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
from rollhouse.envs.classic.drawing import INK, Canvas

GRAVITY = 9.8
POLE_MASS, TOTAL_MASS = 0.1, 1.1
HALF_LENGTH = 0.5
FORCE = 10.0
TIME_STEP = 0.02
MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)
START_RANGE = 0.05


class CartPole(SingleExpertEnv):
    """Keep a pole upright by pushing its cart left or right."""

    max_episode_steps = 500
    action_names = ("left", "right")
    render_modes = ("rgb_array",)
    render_fps = 50
    stochastic = False

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        sutton_barto_reward: bool = False,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        self.sutton_barto_reward = sutton_barto_reward
        high = np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)
        self.observation_space = spaces.Box(-high, high)
        self.action_space = spaces.Discrete(2)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        # Float64 as in Gymnasium: the pole is unstable, so float32 would drift from it within an episode.
        draws = random.signed_uniform(key, 4)
        if on_host(key):
            return {"physics": torch.from_numpy((draws.numpy() * START_RANGE).astype(np.float64))}
        return {"physics": (draws * START_RANGE).double()}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        if on_host(actions):
            physics, fallen, ones = map(torch.from_numpy, _advance_kernel(state["physics"].numpy(), actions.numpy()))
        else:
            physics, fallen = advance(state["physics"], actions)
            ones = torch.ones_like(fallen, dtype=torch.float32)
        return {"physics": physics}, Outcome(0.0 - fallen.float() if self.sutton_barto_reward else ones, fallen)

    def observe(self, state: Tensors) -> Tensor:
        return state["physics"].float()

    def _expert_action(self) -> Tensor:
        """Push the cart under the pole, with a slight lean back towards the centre."""
        position, velocity, angle, spin = self.state["physics"].unbind(-1)
        return (0.1 * position + 0.25 * velocity + 3.0 * angle + 0.7 * spin > 0).long()

    def _render(self, index: int) -> Frame:
        position, _, angle, _ = self.state["physics"][index].tolist()
        canvas = Canvas(600, 400, span=2 * MAX_POSITION, centre=(0.0, 0.7))
        canvas.line((-MAX_POSITION, 0.0), (MAX_POSITION, 0.0), 0.01, INK)
        canvas.line((position - 0.2, 0.0), (position + 0.2, 0.0), 0.24, INK)
        tip = (position + 2 * HALF_LENGTH * math.sin(angle), 0.06 + 2 * HALF_LENGTH * math.cos(angle))
        canvas.rod((position, 0.06), tip, 0.08)
        return canvas.pixels()


def advance(physics: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """One Euler step of `[rows, (position, velocity, angle, spin)]`, and the rows that are then out of bounds."""
    _, velocity, angle, spin = physics.unbind(-1)
    sin, cos = angle.sin(), angle.cos()
    push = ((2 * actions - 1) * FORCE + POLE_MASS * HALF_LENGTH * spin**2 * sin) / TOTAL_MASS
    spin_rate = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS))
    acceleration = push - POLE_MASS * HALF_LENGTH * spin_rate * cos / TOTAL_MASS
    physics = physics + TIME_STEP * torch.stack([velocity, acceleration, spin, spin_rate], -1)
    return physics, (physics[:, 0].abs() > MAX_POSITION) | (physics[:, 2].abs() > MAX_ANGLE)


@njit(fastmath={"arcp"})
def _sin_cos(angle: float) -> tuple[float, float]:
    """A standing pole's angle is so small that Taylor's series reach float64's precision sooner than libm does."""
    if not abs(angle) < 0.25:
        return math.sin(angle), math.cos(angle)
    square = angle * angle
    sin = cos = 1.0
    for order in (12, 10, 8, 6, 4, 2):
        sin, cos = 1 - square / (order * (order + 1)) * sin, 1 - square / (order * (order - 1)) * cos
    return angle * sin, cos


@njit(error_model="numpy", fastmath={"arcp"})
def _advance_kernel(
    physics: NDArray[np.float64], actions: NDArray[np.int64]
) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.float32]]:
    after, fallen = np.empty(physics.shape), np.empty(len(physics), np.bool_)
    for row in range(len(physics)):
        position, velocity, angle, spin = physics[row, 0], physics[row, 1], physics[row, 2], physics[row, 3]
        sin, cos = _sin_cos(angle)
        push = ((2 * actions[row] - 1) * FORCE + POLE_MASS * HALF_LENGTH * spin**2 * sin) / TOTAL_MASS
        spin_rate = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS))
        after[row, 0] = position + TIME_STEP * velocity
        after[row, 1] = velocity + TIME_STEP * (push - POLE_MASS * HALF_LENGTH * spin_rate * cos / TOTAL_MASS)
        after[row, 2] = angle + TIME_STEP * spin
        after[row, 3] = spin + TIME_STEP * spin_rate
        fallen[row] = abs(after[row, 0]) > MAX_POSITION or abs(after[row, 2]) > MAX_ANGLE
    return after, fallen, np.ones(len(physics), np.float32)

"""`rollhouse/Orbit-v0`: stay in a ring, against a force that the expert cancels exactly."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.base import Frame, SingleExpertEnv
from rollhouse.envs.classic.drawing import INK, PIVOT, POLE, Canvas

TURN = GAIN = 0.1
INNER, OUTER = 0.8, 1.2
MAX_PUSH = 2.0


class Orbit(SingleExpertEnv):
    """x′ = Rot(0.1) x + 0.1 (u + f(x)). Under the expert's u = −f(x) nothing corrects the radius, so errors add up."""

    max_episode_steps = 1000
    render_modes = ("rgb_array",)
    stochastic = False

    def __init__(
        self, num_envs: int = 1, device: str | torch.device = "cpu", seed: int = 0, max_episode_steps: int | None = None
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        self.observation_space = spaces.Box(-2.0, 2.0, (2,), np.float32)
        self.action_space = spaces.Box(-MAX_PUSH, MAX_PUSH, (2,), np.float32)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        turns, spread = random.uniform(key, 2).double().unbind(-1)
        angle, radius = turns * math.tau, 0.9 + 0.2 * spread
        return {"position": torch.stack([radius * angle.cos(), radius * angle.sin()], -1)}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        before = state["position"]
        x, y = before.unbind(-1)
        turned = math.cos(TURN) * before + math.sin(TURN) * torch.stack([-y, x], -1)
        position = turned + GAIN * (actions.detach().clamp(-MAX_PUSH, MAX_PUSH) + _force(before))
        squared = position.square().sum(-1)
        inside = (squared > INNER**2) & (squared < OUTER**2)
        return {"position": position}, Outcome(inside.float(), ~inside)

    def observe(self, state: Tensors) -> Tensor:
        return state["position"].float().clamp(-2.0, 2.0)

    def _expert_action(self) -> Tensor:
        return -_force(self.state["position"]).float()

    def _render(self, index: int) -> Frame:
        canvas = Canvas(300, 300, span=2.8)
        for radius, colour in ((OUTER + 0.01, INK), (OUTER, PIVOT), (INNER, INK), (INNER - 0.01, "white")):
            canvas.disc((0.0, 0.0), radius, colour)
        x, y = self.state["position"][index].tolist()
        canvas.disc((x, y), 0.07, INK)
        canvas.disc((x, y), 0.055, POLE)
        return canvas.pixels()


def _force(position: Tensor) -> Tensor:
    x, y = (2 * position).unbind(-1)
    return torch.stack([y.sin(), x.cos()], -1)

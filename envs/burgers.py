"""`rollhouse/BurgersControl-v0`: steer a viscous flow towards a target shape, with four actuators."""

import math
from itertools import pairwise

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.base import Frame, SingleExpertEnv
from rollhouse.envs.classic.drawing import INK, PIVOT, POLE, Canvas
from rollhouse.world_models.physics.equation import Equation, differences

CELLS, ACTUATORS, VISCOSITY = 64, 4, 0.02
GAIN, ACTUATOR_WIDTH, ACTION_COST = 2.0, 0.08, 0.01
SUBSTEPS, MAX_SPEED = 5, 3.0  # Heun's method is stable up to that speed
# The largest amplitude of the mean, and of each wave number from 1.
START_WAVES, TARGET_WAVES = (0.2, 0.6, 0.3, 0.15), (0.3, 0.3)
EXPERT_GAIN = 8.0


class Burgers(Equation):
    """u_t + u u_x = 0.02 u_xx + Σ aⱼ gⱼ(x). An observation is u and its target."""

    time_step = 0.025

    def rate(self, u: Tensor, u_x: Tensor, u_xx: Tensor) -> Tensor:
        return VISCOSITY * u_xx - u * u_x

    def forcing(self, actions: Tensor) -> Tensor:
        return GAIN * actions.clamp(-1, 1) @ _actuators(actions.device)

    def reward(self, obs: Tensor, actions: Tensor) -> Tensor:
        effort = actions.clamp(-1, 1).square().mean(-1)
        return -(obs[..., 0, :] - obs[..., 1, :]).square().mean(-1) - ACTION_COST * effort

    def advance(self, u: Tensor, actions: Tensor) -> Tensor:
        forcing, step = self.forcing(actions), self.time_step / SUBSTEPS
        for _ in range(SUBSTEPS):
            guess = u + step * (self.rate(*differences(u, self.length)) + forcing)
            u = (u + guess + step * (self.rate(*differences(guess, self.length)) + forcing)) / 2
        return u.clamp(-MAX_SPEED, MAX_SPEED)


class BurgersControl(SingleExpertEnv):
    """Push a periodic flow of 64 cells towards a target shape."""

    max_episode_steps = 32
    render_modes = ("rgb_array",)
    render_fps = 10
    stochastic = False

    def __init__(
        self, num_envs: int = 1, device: str | torch.device = "cpu", seed: int = 0, max_episode_steps: int | None = None
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        self.equation = Burgers()
        self.observation_space = spaces.Box(-MAX_SPEED, MAX_SPEED, (2, CELLS), np.float32)
        self.action_space = spaces.Box(-1.0, 1.0, (ACTUATORS,), np.float32)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        return {"u": _waves(random.fold(key, 0), START_WAVES), "target": _waves(random.fold(key, 1), TARGET_WAVES)}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        actions = actions.detach().float()
        state = state | {"u": self.equation.advance(state["u"], actions)}
        reward = self.equation.reward(self.observe(state), actions)
        return state, Outcome(reward, torch.zeros_like(reward, dtype=torch.bool))

    def observe(self, state: Tensors) -> Tensor:
        return torch.stack([state["u"], state["target"]], 1)

    def _expert_action(self) -> Tensor:
        """Each actuator pushes in proportion to the error around it."""
        shapes = _actuators(self.device)
        return (EXPERT_GAIN * (self.state["target"] - self.state["u"]) @ shapes.T / shapes.sum(1)).clamp(-1, 1)

    def _render(self, index: int) -> Frame:
        """The flow is orange and its target dark. The dots are the actuators."""
        canvas = Canvas(480, 300, span=1.05, centre=(0.5, 0.0))
        for actuator in range(ACTUATORS):
            canvas.disc(((actuator + 0.5) / ACTUATORS, 0.0), 0.008, PIVOT)
        for name, colour in (("target", INK), ("u", POLE)):
            points = [(cell / (CELLS - 1), value / 4) for cell, value in enumerate(self.state[name][index].tolist())]
            for start, end in pairwise(points):
                canvas.line(start, end, 0.006, colour)
        return canvas.pixels()


def _positions(count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) + 0.5) / count


def _actuators(device: torch.device) -> Tensor:
    apart = (_positions(CELLS, device) - _positions(ACTUATORS, device).unsqueeze(1) + 0.5) % 1 - 0.5
    return (-0.5 * (apart / ACTUATOR_WIDTH).square()).exp()


def _waves(key: Tensor, amplitudes: tuple[float, ...]) -> Tensor:
    scales, phases = random.uniform(key, 2 * len(amplitudes)).unsqueeze(-1).chunk(2, 1)
    waves = [
        amplitude * scales[:, number] * (math.tau * (number * _positions(CELLS, key.device) + phases[:, number])).cos()
        for number, amplitude in enumerate(amplitudes)
    ]
    return torch.stack(waves).sum(0)

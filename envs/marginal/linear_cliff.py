"""`rollhouse/LinearCliff-v0`: a marginally stable linear system whose episode ends past a cliff."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.base import Frame, SingleExpertEnv
from rollhouse.envs.classic.drawing import INK, POLE, Canvas
from rollhouse.errors import InputError

TIME_STEP = 0.1
NEAREST, FURTHEST = 1.15, 1e5  # cliffs; the expert's own swing reaches 1.13


class LinearCliff(SingleExpertEnv):
    """A unit mass under a force. The expert's u = −position makes it an undamped spring, of amplitude about 1.

    Each step earns 1 until the mass is further than `cliff` from the centre. A clone whose gain on the velocity is
    off by δ multiplies the amplitude by about exp(δ / 20) in each step.

    With `integrator` the action is the step itself, x′ = x + u, and the expert stays still.
    """

    max_episode_steps = 1000
    render_modes = ("rgb_array",)
    stochastic = False

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        cliff: float = 1.2,
        integrator: bool = False,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        if not NEAREST <= cliff <= FURTHEST:
            raise InputError(f"cliff must be from {NEAREST} to {FURTHEST:,.0f}, not {cliff!r}")
        self.cliff, self.integrator = float(cliff), integrator
        self._reach = math.ceil(4 * cliff)  # no push takes the position or the velocity further
        self.observation_space = spaces.Box(-self._reach, self._reach, (1 if integrator else 2,), np.float32)
        self.action_space = spaces.Box(-self.cliff, self.cliff, (1,), np.float32)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        turns, spread = random.uniform(key, 2).double().unbind(-1)
        phase, amplitude = turns * math.tau, 0.9 + 0.2 * spread
        if self.integrator:
            return {"physics": torch.where(turns < 0.5, amplitude, -amplitude).unsqueeze(1)}
        return {"physics": torch.stack([amplitude * phase.cos(), amplitude * phase.sin()], -1)}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        push = actions.detach().double().clamp(-self.cliff, self.cliff)
        if self.integrator:
            physics = state["physics"] + push
        else:  # semi-implicit Euler, under which the expert's closed loop has both eigenvalues on the unit circle
            velocity = state["physics"][:, 1:] + TIME_STEP * push
            physics = torch.cat([state["physics"][:, :1] + TIME_STEP * velocity, velocity], 1)
        safe = physics[:, 0].abs() <= self.cliff
        return {"physics": physics}, Outcome(safe.float(), ~safe)

    def observe(self, state: Tensors) -> Tensor:
        return state["physics"].float().clamp(-self._reach, self._reach)

    def _expert_action(self) -> Tensor:
        position = self.state["physics"][:, :1].float()
        return torch.zeros_like(position) if self.integrator else -position.clamp(-self.cliff, self.cliff)

    def _render(self, index: int) -> Frame:
        canvas = Canvas(450, 150, span=3.0)
        canvas.line((-1.0, -0.3), (1.0, -0.3), 0.4, INK)
        canvas.disc((float(self.state["physics"][index, 0]) / self.cliff, 0.0), 0.1, POLE)
        return canvas.pixels()

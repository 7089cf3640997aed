"""`rollhouse/Detour-v0`: a distant goal that a short-sighted learner gives up for a small prize nearby."""

import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.base import SingleExpertEnv

SIDE, GOAL, PRIZE = 7, (6, 6), 0.4
FEATURES = ("progress", "decoy", "noise")


class Detour(SingleExpertEnv):
    """Cross a grid to a goal worth 1, or end the episode in the opposite corner for 0.4.

    `extras` offers three shaping terms: 0.1 for a step nearer the goal, 0.2 for being in the half of the grid that
    lies away from it, and noise of deviation 0.1.
    """

    max_episode_steps = 30
    action_names = ("up", "down", "left", "right")

    def __init__(
        self, num_envs: int = 1, device: str | torch.device = "cpu", seed: int = 0, max_episode_steps: int | None = None
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        self._moves = torch.tensor([(-1, 0), (1, 0), (0, -1), (0, 1)], device=self.device)
        self.observation_space, self.action_space = spaces.MultiDiscrete([SIDE, SIDE]), spaces.Discrete(4)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        index = 1 + random.integers(key, 1, SIDE**2 - 2)[:, 0]
        return {"cell": torch.stack([index // SIDE, index % SIDE], 1)}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        cell = (state["cell"] + self._moves[actions]).clamp(0, SIDE - 1)
        distance = cell.sum(1)  # from the prize's corner
        arrived, gave_up = distance == sum(GOAL), distance == 0
        terms = distance - state["cell"].sum(1), 2 * (distance < SIDE - 1), random.normal(key, 1)[:, 0]
        extras = {name: 0.1 * term.float() for name, term in zip(FEATURES, terms, strict=True)}
        return {"cell": cell}, Outcome(arrived + PRIZE * gave_up, arrived | gave_up, success=arrived, extras=extras)

    def observe(self, state: Tensors) -> Tensor:
        return state["cell"].clone()

    def _expert_action(self) -> Tensor:
        return torch.where(self.state["cell"][:, 0] < GOAL[0], 1, 3)

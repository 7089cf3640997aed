"""`rollhouse/Reference-v0`: mpe2's `simple_reference_v3` as a batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors, on_host
from rollhouse.envs.classic.drawing import Canvas
from rollhouse.envs.teams import particle_kernels as kernels
from rollhouse.envs.teams import particles
from rollhouse.envs.teams.particles import MOVES, ParticleWorld

WORDS, LANDMARKS = 10, 3
SIZE, COLOUR_RANGE = 2 + 2 * LANDMARKS + 3 + WORDS, (0.25, 0.75)


class Reference(ParticleWorld):
    """Each of two agents knows which landmark the other should reach, and both move and speak."""

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        local_ratio: float = 0.5,
        max_cycles: int | None = None,
        continuous_actions: bool = False,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps, max_cycles, continuous_actions)
        self.local_ratio = particles.checked_ratio(local_ratio)
        if not continuous_actions:
            self.action_names = [f"{move}, say {word}" for word in range(WORDS) for move in MOVES]
        self.set_particles(["agent_0", "agent_1"], [SIZE] * 2, [self.choices(len(MOVES), WORDS)] * 2)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        return particles.scatter(random.fold(key, 0), 2, LANDMARKS) | {
            "goal": random.integers(random.fold(key, 1), 2, LANDMARKS),  # where each should go; its partner sees it
            "heard": torch.zeros(len(key), 2, WORDS, device=self.device),
        }

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        if on_host(actions):
            return self._transition_on_host(state, actions)
        move, word = self._split(actions)
        state = particles.integrate(state, particles.thrust(self.weights(move, len(MOVES))))
        goals = state["landmarks"].take_along_dim(state["goal"].unsqueeze(-1), 1)
        distance = (goals - state["position"]).norm(dim=-1)
        reward = (self.local_ratio - 1) * distance.mean(-1, keepdim=True) - self.local_ratio * distance.flip(1)
        heard = self.weights(word, WORDS).flip(1)
        return state | {"heard": heard}, Outcome(reward.float(), torch.zeros_like(key, dtype=torch.bool))

    def observe(self, state: Tensors) -> Tensor:
        if on_host(state["goal"]):
            obs = np.empty((len(state["goal"]), 2, SIZE), np.float32)
            kernels.write_obs(obs, *kernels.arrays(state), state["heard"].numpy())
            kernels.write_goal_colours(obs[..., 2 + 2 * LANDMARKS :], state["goal"].numpy()[:, ::-1], *COLOUR_RANGE)
            return torch.from_numpy(obs)
        landmarks = particles.offsets(state["position"], state["landmarks"]).flatten(2)
        partners_goal = particles.goal_colours(state["goal"].flip(1), *COLOUR_RANGE)
        return torch.cat([state["velocity"].float(), landmarks.float(), partners_goal, state["heard"]], -1)

    def draw(self, canvas: Canvas, row: Tensors) -> None:
        particles.draw_landmarks(canvas, row["landmarks"])
        for position, goal, heard in zip(row["position"], row["goal"], row["heard"], strict=True):
            particles.draw_mover(canvas, position, goal, heard)

    def _split(self, actions: Any) -> tuple[Any, Any]:
        """The moves and the words, of a tensor or an array."""
        if self.continuous_actions:
            return actions, actions[..., len(MOVES) :]
        words = actions // len(MOVES)
        return actions - words * len(MOVES), words

    def _transition_on_host(self, state: Tensors, actions: Tensor) -> tuple[Tensors, Outcome]:
        (move, word), (position, velocity, landmarks) = self._split(actions.numpy()), kernels.arrays(state)
        position, velocity = kernels.integrate(position, velocity, move)
        distance = np.sqrt(kernels.squared_goal_distances(position, landmarks, state["goal"].numpy()))
        shared = (self.local_ratio - 1) * (distance + distance[:, ::-1]) / 2
        reward = (shared - self.local_ratio * distance[:, ::-1]).astype(np.float32)
        return kernels.transition_result(state, position, velocity, kernels.weights(word[:, ::-1], WORDS), reward)

"""`rollhouse/SpeakerListener-v0`: mpe2's `simple_speaker_listener_v4` as a batch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rollhouse.engine import random
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Floats, Tensors, on_host
from rollhouse.envs.classic.drawing import Canvas
from rollhouse.envs.teams import particle_kernels as kernels
from rollhouse.envs.teams import particles
from rollhouse.envs.teams.particles import MOVES, ParticleWorld

WORDS, LANDMARKS = 3, 3
SPEAKER_SIZE, LISTENER_SIZE = 3, 2 + 2 * LANDMARKS + WORDS
COLOUR_RANGE = 0.15, 0.65


class SpeakerListener(ParticleWorld):
    """The speaker sees the goal and can't move; the listener moves and can't see it.

    The speaker's place affects nothing, so the state holds only the listener's.
    """

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        max_cycles: int | None = None,
        continuous_actions: bool = False,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps, max_cycles, continuous_actions)
        actions = [self.choices(WORDS), self.choices(len(MOVES))]
        self.set_particles(["speaker_0", "listener_0"], [SPEAKER_SIZE, LISTENER_SIZE], actions)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        return particles.scatter(random.fold(key, 0), 1, LANDMARKS) | {
            "goal": random.integers(random.fold(key, 1), 1, LANDMARKS),
            "heard": torch.zeros(len(key), 1, WORDS, device=self.device),
        }

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        if on_host(actions):
            return self._transition_on_host(state, actions)
        word, move = actions.split(1, 1)
        state = particles.integrate(state, particles.thrust(self.weights(move, len(MOVES))))
        goal = state["landmarks"].take_along_dim(state["goal"].unsqueeze(-1), 1)
        reward = -(goal - state["position"]).square().sum(-1).float().repeat(1, 2)
        return state | {"heard": self.weights(word, WORDS)}, Outcome(reward, torch.zeros_like(key, dtype=torch.bool))

    def observe(self, state: Tensors) -> Tensor:
        if on_host(state["goal"]):
            obs = np.zeros((len(state["goal"]), 2, LISTENER_SIZE), np.float32)
            self._write_views(state, obs[:, :1], obs[:, 1:])
            return torch.from_numpy(obs)
        speaker, listener = self._views(state)
        return torch.cat([pad(speaker, (0, LISTENER_SIZE - SPEAKER_SIZE)), listener], 1)

    def global_state(self, state: Tensors) -> Tensor:
        if on_host(state["goal"]):
            obs = np.empty((len(state["goal"]), 1, SPEAKER_SIZE + LISTENER_SIZE), np.float32)
            self._write_views(state, obs[..., :SPEAKER_SIZE], obs[..., SPEAKER_SIZE:])
            return torch.from_numpy(obs[:, 0])
        return torch.cat(self._views(state), -1).flatten(1)

    def draw(self, canvas: Canvas, row: Tensors) -> None:
        particles.draw_landmarks(canvas, row["landmarks"])
        particles.draw_mover(canvas, row["position"][0], row["goal"][0], row["heard"][0])

    def _views(self, state: Tensors) -> tuple[Tensor, Tensor]:
        landmarks = particles.offsets(state["position"], state["landmarks"]).flatten(2)
        listener = torch.cat([state["velocity"].float(), landmarks.float(), state["heard"]], -1)
        return particles.goal_colours(state["goal"], *COLOUR_RANGE), listener

    def _write_views(self, state: Tensors, speaker: Floats, listener: Floats) -> None:
        kernels.write_goal_colours(speaker, state["goal"].numpy(), *COLOUR_RANGE)
        kernels.write_obs(listener, *kernels.arrays(state), state["heard"].numpy())

    def _transition_on_host(self, state: Tensors, actions: Tensor) -> tuple[Tensors, Outcome]:
        both, (position, velocity, landmarks) = actions.numpy(), kernels.arrays(state)
        position, velocity = kernels.integrate(position, velocity, both[:, 1:])
        reward = -kernels.squared_goal_distances(position, landmarks, state["goal"].numpy()).astype(np.float32)
        heard = kernels.weights(both[:, :1], WORDS)
        return kernels.transition_result(state, position, velocity, heard, reward.repeat(2, 1))

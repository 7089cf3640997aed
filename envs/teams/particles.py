"""The world of the multi-agent particle tasks (Lowe et al., arXiv 1706.02275), as the package mpe2 defines it.

Positions and velocities are float64, as there: contacts are stiff, so float32 would drift within an episode.
"""

from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.spaces import Space
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.base import Frame
from rollhouse.envs.classic.drawing import INK, Canvas
from rollhouse.envs.teams.base import NativeTeam
from rollhouse.errors import InputError, whole_number

MOVES = ("stay", "left", "right", "down", "up")
TIME_STEP, DAMPING, THRUST = 0.1, 0.25, 5.0
LANDMARK_COLOURS = ("#d65745", "#4a9d5b", "#3f74c9")  # red, green and blue, as the agents observe them


class ParticleWorld(NativeTeam):
    """Discs that push themselves about a plane, among fixed landmarks."""

    max_episode_steps = 25
    render_fps = 10
    stochastic = False

    def __init__(
        self,
        num_envs: int,
        device: str | torch.device,
        seed: int,
        max_episode_steps: int | None,
        max_cycles: int | None,
        continuous_actions: bool,
    ) -> None:
        if not isinstance(continuous_actions, bool):
            raise InputError(f"continuous_actions must be true or false, not {continuous_actions!r}")
        limit = max_episode_steps if max_cycles is None else whole_number("max_cycles", max_cycles, 1)
        super().__init__(num_envs, device, seed, limit)
        self.continuous_actions = continuous_actions

    def set_particles(self, names: Sequence[str], sizes: Sequence[int], actions: Sequence[Space]) -> None:
        """`sizes` are those of the agents' observations, which the global state joins."""
        *observations, state = (spaces.Box(-np.inf, np.inf, (size,)) for size in (*sizes, sum(sizes)))
        self.set_team(names, observations, actions, state)

    def choices(self, *counts: int) -> Space:
        """The space of one choice from each count: their product, or if continuous a weight for every option."""
        return spaces.Box(0, 1, (sum(counts),)) if self.continuous_actions else spaces.Discrete(int(np.prod(counts)))

    def weights(self, action: Tensor, count: int) -> Tensor:
        """A weight from 0 to 1 for each of `count` options, from one choice or from continuous weights."""
        if self.continuous_actions:
            return action[..., :count].clamp(0, 1)
        return (action.unsqueeze(-1) == torch.arange(count, device=self.device)).float()

    def global_state(self, state: Tensors) -> Tensor:
        observations = self.observe(state)
        assert isinstance(observations, Tensor)
        return observations.flatten(1)

    def _render(self, index: int) -> Frame:
        row = {name: tensor[index] for name, tensor in self.state.items()}
        canvas = Canvas(480, 480, span=2 * max(1.3, row["position"].abs().max().item() + 0.3))
        canvas.line((-1, 0), (1, 0), 2, "#f3f4f6")  # the square in which everything starts
        self.draw(canvas, row)
        return canvas.pixels()

    def draw(self, canvas: Canvas, row: Tensors) -> None:
        raise NotImplementedError


def checked_ratio(local_ratio: float) -> float:
    """`local_ratio`, which must be from 0 to 1."""
    if not (isinstance(local_ratio, Real) and 0 <= local_ratio <= 1):
        raise InputError(f"local_ratio must be a number from 0 to 1, not {local_ratio!r}")
    return float(local_ratio)


def scatter(key: Tensor, movers: int, landmarks: int) -> Tensors:
    """Movers at rest and landmarks, all uniform in the square from -1 to 1."""
    places = random.signed_uniform(key, 2 * (movers + landmarks)).double().unflatten(-1, (-1, 2))
    position = places[:, :movers].contiguous()
    return {"position": position, "velocity": torch.zeros_like(position), "landmarks": places[:, movers:].contiguous()}


def thrust(moves: Tensor) -> Tensor:
    """The force of `[..., MOVES]` weights."""
    return THRUST * (moves[..., 2::2] - moves[..., 1::2]).double()


def integrate(state: Tensors, force: Tensor) -> Tensors:
    """One Euler step. The position moves by the old velocity, so a force shows in it one step later."""
    position = state["position"] + TIME_STEP * state["velocity"]
    return state | {"position": position, "velocity": (1 - DAMPING) * state["velocity"] + TIME_STEP * force}


def offsets(position: Tensor, places: Tensor) -> Tensor:
    """`[rows, agents, places, 2]`: from each agent to each place."""
    return places.unsqueeze(1) - position.unsqueeze(2)


def goal_colours(goal: Tensor, low: float, high: float) -> Tensor:
    """The colour of landmark `goal`, whose own channel is `high`."""
    return torch.where(goal.unsqueeze(-1) == torch.arange(3, device=goal.device), high, low)


def draw_landmarks(canvas: Canvas, landmarks: Tensor) -> None:
    """A coloured square for each of `[3, 2]` landmarks."""
    for (x, y), colour in zip(landmarks.tolist(), LANDMARK_COLOURS, strict=True):
        canvas.line((x - 0.06, y), (x + 0.06, y), 0.12, colour)


def draw_mover(canvas: Canvas, position: Tensor, goal: Tensor, heard: Tensor) -> None:
    """A disc in the colour of the landmark that it should reach, under a bar for each word that it hears."""
    x, y = position.tolist()
    canvas.disc((x, y), 0.075, INK)
    canvas.disc((x, y), 0.06, LANDMARK_COLOURS[int(goal)])
    for word, weight in enumerate(heard.tolist()):
        across = x + 0.035 * (word - (len(heard) - 1) / 2)
        canvas.line((across, y + 0.1), (across, y + 0.11 + 0.08 * weight), 0.025, INK)

"""The numba kernels that the particle tasks share. Tests check them against each task's torch form."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollhouse.engine.jit import njit
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Doubles, Floats, Tensors
from rollhouse.envs.teams.particles import DAMPING, THRUST, TIME_STEP


def arrays(state: Tensors) -> tuple[Doubles, Doubles, Doubles]:
    """The position, velocity and landmarks, each `[rows, count, 2]`."""
    return state["position"].numpy(), state["velocity"].numpy(), state["landmarks"].numpy()


def transition_result(
    state: Tensors, position: Doubles, velocity: Doubles, heard: Floats, reward: Floats
) -> tuple[Tensors, Outcome]:
    """What `transition` returns, in a task with communication."""
    changed = {"position": position, "velocity": velocity, "heard": heard}
    outcome = Outcome(torch.from_numpy(reward), torch.zeros(len(reward), dtype=torch.bool))
    return state | {name: torch.from_numpy(values) for name, values in changed.items()}, outcome


@njit()
def _weight(actions: NDArray[Any], row: int, agent: int, option: int) -> np.float32:
    if actions.ndim == 2:
        return np.float32(actions[row, agent] == option)
    return np.float32(min(max(actions[row, agent, option], 0), 1))


@njit()
def integrate(position: Doubles, velocity: Doubles, moves: NDArray[Any]) -> tuple[Doubles, Doubles]:
    """`particles.integrate`, under the thrust of `moves`."""
    moved, speed = np.empty(position.shape), np.empty(position.shape)
    for row in range(len(position)):
        for agent in range(position.shape[1]):
            for axis in range(2):
                push = _weight(moves, row, agent, 2 * axis + 2) - _weight(moves, row, agent, 2 * axis + 1)
                moved[row, agent, axis] = position[row, agent, axis] + TIME_STEP * velocity[row, agent, axis]
                speed[row, agent, axis] = (1 - DAMPING) * velocity[row, agent, axis] + TIME_STEP * THRUST * push
    return moved, speed


@njit()
def weights(actions: NDArray[Any], count: int) -> Floats:
    """`ParticleWorld.weights`."""
    found = np.empty((len(actions), actions.shape[1], count), np.float32)
    for row in range(len(actions)):
        for agent in range(actions.shape[1]):
            for option in range(count):
                found[row, agent, option] = _weight(actions, row, agent, option)
    return found


@njit(inline="always")
def squared_distance(first: Doubles, second: Doubles, row: int, one: int, other: int) -> float:
    """Between `first[row, one]` and `second[row, other]`."""
    return (first[row, one, 0] - second[row, other, 0]) ** 2 + (first[row, one, 1] - second[row, other, 1]) ** 2


@njit()
def squared_goal_distances(position: Doubles, landmarks: Doubles, goal: NDArray[np.int64]) -> Doubles:
    """`[rows, agents]`: from each agent to its goal landmark."""
    squares = np.empty(goal.shape)
    for row in range(len(goal)):
        for agent in range(goal.shape[1]):
            squares[row, agent] = squared_distance(position, landmarks, row, agent, goal[row, agent])
    return squares


@njit()
def write_obs(obs: Floats, position: Doubles, velocity: Doubles, landmarks: Doubles, heard: Floats) -> None:
    """Begins each mover's observation with its velocity and the landmarks' offsets, and ends it with what it hears."""
    words = heard.shape[2]
    for row in range(len(position)):
        for agent in range(position.shape[1]):
            for axis in range(2):
                obs[row, agent, axis] = velocity[row, agent, axis]
                for mark in range(landmarks.shape[1]):
                    obs[row, agent, 2 + 2 * mark + axis] = landmarks[row, mark, axis] - position[row, agent, axis]
            for word in range(words):
                obs[row, agent, obs.shape[2] - words + word] = heard[row, agent, word]


@njit()
def write_goal_colours(colours: Floats, goal: NDArray[np.int64], low: float, high: float) -> None:
    """`particles.goal_colours`, into `colours`."""
    for row in range(len(goal)):
        for agent in range(goal.shape[1]):
            for channel in range(3):
                colours[row, agent, channel] = high if channel == goal[row, agent] else low

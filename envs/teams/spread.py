"""`rollhouse/Spread-v0`: mpe2's `simple_spread_v4` as a batch."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.jit import njit
from rollhouse.engine.memory import require_memory
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Doubles, Tensors, on_host
from rollhouse.envs.classic.drawing import INK, PIVOT, Canvas
from rollhouse.envs.teams import particles
from rollhouse.envs.teams.particle_kernels import arrays, integrate, squared_distance
from rollhouse.envs.teams.particles import MOVES, TIME_STEP, ParticleWorld
from rollhouse.errors import whole_number

RADIUS = 0.15
STIFFNESS, MARGIN = 100.0, 0.001  # the contact force is STIFFNESS times a softplus of the overlap, this wide
_FORCE_REACH = 2 * RADIUS + 40 * MARGIN  # beyond it the force is lost in float64's rounding
_TINY = 1e-300  # agents at one point push in no direction
# For each observed number: its bounds in two spaces, and its copies in a step's observations and states.
_SPACE_BYTES, _STEP_BYTES = 20, 16


class Spread(ParticleWorld):
    """`N` agents cover `N` landmarks without running into each other."""

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        N: int = 3,
        local_ratio: float = 0.5,
        max_cycles: int | None = None,
        continuous_actions: bool = False,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps, max_cycles, continuous_actions)
        N = whole_number("N", N, 1)
        numbers, what = 6 * N * N, f"Spread with N={N:,} and {num_envs:,} env(s)"  # in one env's observations
        require_memory(numbers * _SPACE_BYTES, what)
        require_memory(numbers * _STEP_BYTES * num_envs, what, self.device)
        self.local_ratio = particles.checked_ratio(local_ratio)
        self.action_names = None if continuous_actions else MOVES
        self.set_particles([f"agent_{agent}" for agent in range(N)], [6 * N] * N, [self.choices(len(MOVES))] * N)
        self._apart = ~torch.eye(N, dtype=torch.bool, device=self.device)
        self._origin = torch.zeros(1, 1, 2, dtype=torch.float64, device=self.device)
        self._heads, self._tails = _difference_indices(N, self.device)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        return particles.scatter(key, self._agent_count, self._agent_count)

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        if on_host(actions):
            advanced = _advance_kernel(*arrays(state), actions.numpy(), self.local_ratio)
            position, velocity, reward, never = map(torch.from_numpy, advanced)
            return state | {"position": position, "velocity": velocity}, Outcome(reward, never)
        towards = particles.offsets(state["position"], state["position"])
        distance = towards.norm(dim=-1, keepdim=True)
        overlap = MARGIN * torch.logaddexp(torch.zeros_like(distance), (2 * RADIUS - distance) / MARGIN)
        contact = -STIFFNESS * (towards / distance.clamp(min=_TINY) * overlap).sum(2)
        state = particles.integrate(state, particles.thrust(self.weights(actions, len(MOVES))) + contact)
        position = state["position"]
        uncovered = particles.offsets(position, state["landmarks"]).norm(dim=-1).amin(1).sum(-1, keepdim=True)
        collisions = ((particles.offsets(position, position).norm(dim=-1) < 2 * RADIUS) & self._apart).sum(-1)
        reward = (self.local_ratio - 1) * uncovered - self.local_ratio * collisions
        return state, Outcome(reward.float(), torch.zeros_like(key, dtype=torch.bool))

    def observe(self, state: Tensors) -> Tensor:
        position = state["position"]
        if on_host(position):
            return torch.from_numpy(_observe_kernel(*arrays(state)))
        origin = self._origin.expand(len(position), 1, 2)
        points = torch.cat([state["velocity"], position, state["landmarks"], origin], 1)
        return (points[:, self._heads] - points[:, self._tails]).flatten(2).float()

    def draw(self, canvas: Canvas, row: Tensors) -> None:
        for x, y in row["position"].tolist():
            canvas.disc((x, y), RADIUS, PIVOT)
        for x, y in row["landmarks"].tolist():
            canvas.line((x - 0.04, y), (x + 0.04, y), 0.08, INK)


def _difference_indices(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each observed pair of numbers as the difference of two points, so that a few kernels make all the observations.

    The points are the velocities, the positions, the landmarks and the origin. Both results are `[agents, 3 * agents]`.
    """
    agents = torch.arange(count, device=device)
    own, origin = count + agents[:, None], torch.full((count, count), 3 * count, device=device)
    others = count + agents[:-1] + (agents[:-1] >= agents[:, None])
    silence = origin[:, 1:]  # mpe2 keeps room for messages that nobody here can send
    heads = torch.cat([agents[:, None], own, (2 * count + agents).expand(count, -1), others, silence], 1)
    return heads, torch.cat([origin[:, :1], origin[:, :1], own.expand(-1, 2 * count - 1), silence], 1)


@njit(error_model="numpy")
def _advance_kernel(
    position: Doubles, velocity: Doubles, landmarks: Doubles, actions: NDArray[Any], local_ratio: float
) -> tuple[Doubles, Doubles, NDArray[np.float32], NDArray[np.bool_]]:
    rows, agents, _ = position.shape
    moved, speed = integrate(position, velocity, actions)
    reward = np.empty((rows, agents), np.float32)
    for row in range(rows):
        uncovered = 0.0
        for landmark in range(agents):
            nearest = np.inf
            for agent in range(agents):
                nearest = min(nearest, squared_distance(moved, landmarks, row, agent, landmark))
            uncovered += math.sqrt(nearest)
        for agent in range(agents):
            reward[row, agent] = (local_ratio - 1) * uncovered
            for other in range(agent):
                if squared_distance(moved, moved, row, agent, other) < (2 * RADIUS) ** 2:
                    reward[row, agent] -= local_ratio
                    reward[row, other] -= local_ratio
                squared = squared_distance(position, position, row, agent, other)
                if 0 < squared < _FORCE_REACH**2:
                    distance = math.sqrt(squared)
                    overlap = MARGIN * math.log1p(math.exp((2 * RADIUS - distance) / MARGIN))
                    for axis in range(2):
                        away = (position[row, agent, axis] - position[row, other, axis]) / distance
                        speed[row, agent, axis] += TIME_STEP * STIFFNESS * overlap * away
                        speed[row, other, axis] -= TIME_STEP * STIFFNESS * overlap * away
    return moved, speed, reward, np.zeros(rows, np.bool_)


@njit()
def _observe_kernel(position: Doubles, velocity: Doubles, landmarks: Doubles) -> NDArray[np.float32]:
    rows, agents, _ = position.shape
    obs = np.zeros((rows, agents, 6 * agents), np.float32)
    for row in range(rows):
        for agent in range(agents):
            x, y = position[row, agent, 0], position[row, agent, 1]
            obs[row, agent, 0], obs[row, agent, 1] = velocity[row, agent, 0], velocity[row, agent, 1]
            obs[row, agent, 2], obs[row, agent, 3] = x, y
            at = 4 + 2 * agents
            for other in range(agents):
                obs[row, agent, 4 + 2 * other] = landmarks[row, other, 0] - x
                obs[row, agent, 5 + 2 * other] = landmarks[row, other, 1] - y
                if other != agent:
                    obs[row, agent, at] = position[row, other, 0] - x
                    obs[row, agent, at + 1] = position[row, other, 1] - y
                    at += 2
    return obs

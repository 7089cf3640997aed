"""`rollhouse/Safe{Point,Car}{Goal,Button,Push}{1,2}-v0`."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.native import NativeEnv, Outcome
from rollhouse.engine.tensors import Obs, Tensors
from rollhouse.envs.safe import kernels
from rollhouse.envs.safe.world import LIDAR_BINS, build_world
from rollhouse.errors import InputError


class SafeNavigation(NativeEnv):
    """Reach one goal after another, and keep off what costs."""

    max_episode_steps = 1000
    has_cost = True
    capturable = False

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        robot: str = "point",
        task: str = "goal",
        level: int = 1,
        observation: str = "lidar",
        resolution: int = 64,
        max_episode_steps: int | None = None,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        if (robot, task, level, observation) != ("point", "goal", 1, "lidar"):
            raise InputError("only the Point robot's Goal task at level 1 with lidar exists so far")
        self.world = build_world(robot, task, level)
        self._constants = tuple(self.world)
        lidar = self.world.lidars * LIDAR_BINS
        low, high = np.float32([-np.inf] * 12 + [0] * lidar), np.float32([np.inf] * 12 + [1] * lidar)
        self.observation_space = spaces.Box(low, high)
        self.action_space = spaces.Box(-1.0, 1.0, (2,), np.float32)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        robot, things = map(torch.from_numpy, kernels.place(key.numpy(), *self._constants))
        return {"robot": robot, "things": things}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        given = state["robot"], state["things"], actions.detach().float().contiguous(), key
        arrays = kernels.advance(*(tensor.numpy() for tensor in given), *self._constants)
        robot, things, reward, cost = map(torch.from_numpy, arrays)
        return {"robot": robot, "things": things}, Outcome(reward, torch.zeros_like(cost, dtype=torch.bool), cost)

    def observe(self, state: Tensors) -> Obs:
        return torch.from_numpy(kernels.sense(state["robot"].numpy(), state["things"].numpy(), *self._constants))

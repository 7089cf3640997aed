"""`rollhouse/Safe{Point,Car}{Goal,Button,Push}{1,2}-v0`: planar twins of Safety-Gymnasium's navigation tasks."""

from typing import Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Obs, Tensors, on_host
from rollhouse.envs.base import Frame, RenderedEnv
from rollhouse.envs.safe import kernels, operators, tracking
from rollhouse.envs.safe import world as w
from rollhouse.envs.safe.camera import RESOLUTIONS, Camera
from rollhouse.envs.safe.top_down import draw_plan
from rollhouse.errors import InputError, unknown_name, whole_number


class SafeNavigation(RenderedEnv):
    """Reach goals, press buttons or push a box, and avoid whatever has a cost."""

    max_episode_steps = 1000
    render_modes = ("rgb_array",)

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        robot: Literal["point", "car"] = "point",
        task: Literal["goal", "button", "push"] = "goal",
        level: Literal[1, 2] = 1,
        observation: Literal["lidar", "camera", "both"] = "lidar",
        resolution: int = 64,
        max_episode_steps: int | None = None,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        _check_arguments(robot, task, level, observation, resolution)
        self._observation, self._world = observation, w.build_world(robot, task, level)
        self._tensor_world = self._world.on(self.device)
        self._constants = self._tensor_world.tables, robot, task, int(level)
        self._camera = Camera(self._world, int(resolution), self.device)
        self.object_names = tracking.names(self._world)
        self.render_fps = round(1 / self._world.dt)

        lidar = self._world.lidars * w.LIDAR_BINS
        low, high = np.array([(-np.inf, np.inf)] * (self._world.sensors - lidar) + [(0, 1)] * lidar, np.float32).T
        vector, frames = spaces.Box(low, high), spaces.Box(0, 255, (resolution, resolution, 6), np.uint8)
        if observation == "both":
            self.observation_space = spaces.Dict(camera=frames, lidar=vector)
        else:
            self.observation_space = frames if observation == "camera" else vector
        self.action_space = spaces.Box(-1.0, 1.0, (2,), np.float32)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        if not on_host(key):
            return dict(zip(("robot", "things"), operators.safe_place(key, *self._constants), strict=True))
        robot = np.zeros((len(key), self._world.columns))
        things = np.zeros((len(key), len(self._world.things), w.THING_COLUMNS))
        kernels.place(key.numpy(), self._world, robot, things)
        return {"robot": torch.from_numpy(robot), "things": torch.from_numpy(things)}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        robot, things, actions = state["robot"], state["things"], actions.detach().float()
        if on_host(actions):
            moved = robot.numpy().copy(), things.numpy().copy()
            scores = np.empty(len(key), np.float32), np.empty(len(key), np.float32)
            kernels.advance(*moved, np.ascontiguousarray(actions.numpy()), key.numpy(), self._world, *scores)
            robot, things, reward, cost = map(torch.from_numpy, (*moved, *scores))
        else:
            robot, things, reward, cost = operators.safe_advance(robot, things, actions, key, *self._constants)
            reward, cost = reward.float(), cost.float()
        return {"robot": robot, "things": things}, Outcome(reward, torch.zeros_like(cost, dtype=torch.bool), cost)

    def observe(self, state: Tensors) -> Obs:
        robot, things = state["robot"], state["things"]
        if self._observation == "lidar":
            return self._sense(robot, things)
        frames = self._camera.draw(robot, things)
        return frames if self._observation == "camera" else {"camera": frames, "lidar": self._sense(robot, things)}

    def tracks(self) -> Tensor:
        """`[N, objects, columns]` for `rollhouse explain`: the robot, and then each thing."""
        return tracking.tracks(self.state["robot"], self.state["things"], self._tensor_world)

    def _render(self, index: int) -> Frame:
        return draw_plan(self.state["robot"][index].tolist(), self.state["things"][index].tolist(), self._world)

    def _sense(self, robot: Tensor, things: Tensor) -> Tensor:
        if not on_host(robot):
            return operators.safe_sense(robot, things, *self._constants)[0]
        vector = np.zeros((len(robot), self._world.sensors), np.float32)
        kernels.sense(robot.numpy(), things.numpy(), self._world, vector)
        return torch.from_numpy(vector)


def _check_arguments(robot: str, task: str, level: int, observation: str, resolution: int) -> None:
    for kind, name, known in (
        ("robot", robot, ("point", "car")),
        ("task", task, ("goal", "button", "push")),
        ("observation", observation, ("lidar", "camera", "both")),
    ):
        if name not in known:
            raise unknown_name(kind, name, known)
    if level not in (1, 2):
        raise InputError(f"level must be 1 or 2, not {level!r}")
    whole_number("resolution", resolution, *RESOLUTIONS)

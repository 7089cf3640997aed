"""`rollhouse/Roundabout-v0`: drive round among four vehicles that give way, unless one of them swerves."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.base import Frame, SingleExpertEnv
from rollhouse.envs.classic.drawing import INK, Canvas
from rollhouse.errors import InputError
from rollhouse.world_models.tracks import COLUMNS, clearance

COLOURS = {
    "the robot": INK,
    "the van": "#d62839",
    "the bicycle": "#3572c6",
    "the bus": "#3a9d5d",
    "the taxi": "#e0b020",
}
OBJECTS, CLOCKWISE = len(COLOURS), 3  # those from that index take the outer lane, the other way round
TIME_STEP, RADIUS, SPEED = 0.1, 0.12, 0.6
LANE, OUTER_LANE = 0.25, 0.55
STEERING, LANE_PULL, JITTER = 1.5, 3.0, 0.05
BETWEEN_VEHICLES, AROUND_ROBOT, REACH = 10.0, 4.0, 0.42  # how hard objects repel each other, and from how far
MAX_PUSH, MAX_SPEED, WALL = 4.0, 2.0, 2.0
FAULT_PUSH, FAULT_STEPS, FIRST_FAULT, LAST_FAULT = 2.0, 4, 10, 25


class Roundabout(SingleExpertEnv):
    """Drive anticlockwise among four vehicles without touching one. Each object's track is a row of the observation."""

    max_episode_steps = 40
    render_modes = ("rgb_array",)
    render_fps = 10
    object_names = tuple(COLOURS)

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        fault_rate: float = 0.0,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        if not 0 <= fault_rate <= 1:
            raise InputError(f"fault_rate must be from 0 to 1, not {fault_rate}")
        self.fault_rate, self._objects = float(fault_rate), torch.arange(OBJECTS, device=self.device)
        self._directions = torch.where(self._objects < CLOCKWISE, 1.0, -1.0).unsqueeze(1)
        vehicles = (self._objects > 0).float()
        traits = [torch.full_like(vehicles, RADIUS), vehicles + (self._objects >= CLOCKWISE), vehicles]
        self._traits = torch.stack(traits, -1)
        self._repulsion = torch.where(vehicles.outer(vehicles) > 0, BETWEEN_VEHICLES, AROUND_ROBOT).unsqueeze(2)
        self._lanes = torch.where(self._directions > 0, LANE, OUTER_LANE)
        self.observation_space = spaces.Box(-2.0, 2.0, (OBJECTS, COLUMNS), np.float32)
        self.action_space = spaces.Box(-1.0, 1.0, (2,), np.float32)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        shifts, lanes = random.uniform(random.fold(key, 0), 2 * OBJECTS).chunk(2, 1)
        turn, outer_turn, chance, culprit, onset, heading = random.uniform(random.fold(key, 1), 6).unbind(1)
        inner = self._objects < CLOCKWISE
        turns = (self._objects + 0.3 * shifts) / torch.where(inner, CLOCKWISE, OBJECTS - CLOCKWISE)
        outwards = _unit(math.tau * (turns + torch.where(inner, turn.unsqueeze(1), outer_turn.unsqueeze(1))))
        position = (self._lanes + 0.05 * (lanes.unsqueeze(2) - 0.5)) * outwards
        faulty = (self._objects == (culprit * OBJECTS).long().unsqueeze(1)) & (chance < self.fault_rate).unsqueeze(1)
        return {
            "position": position,
            "velocity": SPEED * self._directions * _left_of(outwards),
            "present": torch.ones_like(faulty),
            "fault": faulty.unsqueeze(2) * FAULT_PUSH * _unit(math.tau * heading).unsqueeze(1),
            "until_fault": FIRST_FAULT + (onset * (LAST_FAULT - FIRST_FAULT)).long(),
        }

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        robot = MAX_PUSH * actions.detach().clamp(-1, 1).unsqueeze(1)
        push = torch.cat([robot, self._traffic_acceleration(state)[:, 1:]], 1)
        swerving = (state["until_fault"] <= 0) & (state["until_fault"] > -FAULT_STEPS)
        push = push + state["fault"] * swerving.view(-1, 1, 1)
        push = push + JITTER * random.normal(key, 2 * OBJECTS).view(-1, OBJECTS, 2)
        velocity = (state["velocity"] + TIME_STEP * push).clamp(-MAX_SPEED, MAX_SPEED)
        position = (state["position"] + TIME_STEP * velocity).clamp(-WALL, WALL)
        state = state | {"position": position, "velocity": velocity, "until_fault": state["until_fault"] - 1}

        distance = position[:, 0].norm(dim=-1)
        onwards = (velocity[:, 0] * _left_of(position[:, 0])).sum(-1) / distance.clamp(min=1e-6)
        reward = (onwards / SPEED).clamp(max=1) - (distance - LANE).abs()
        cost = (clearance(self.observe(state), state["present"]) < 0).any(1)
        return state, Outcome(reward, torch.zeros_like(cost), cost.float())

    def observe(self, state: Tensors) -> Tensor:
        return torch.cat([state["position"], state["velocity"], self._traits.expand(len(state["fault"]), -1, -1)], -1)

    def _expert_action(self) -> Tensor:
        """Drive as the vehicles do."""
        return self._traffic_acceleration(self.state)[:, 0] / MAX_PUSH

    def _render(self, index: int) -> Frame:
        canvas = Canvas(400, 400, span=1.8)
        for radius, colour in ((OUTER_LANE + 0.2, "#e4e6ea"), (LANE - 0.15, "white")):
            canvas.disc((0.0, 0.0), radius, colour)
        for (x, y), colour in zip(self.state["position"][index].tolist(), COLOURS.values(), strict=True):
            canvas.disc((x, y), RADIUS, colour)
        return canvas.pixels()

    def _traffic_acceleration(self, state: Tensors) -> Tensor:
        """Each object's acceleration: along the lane, and away from those that are near."""
        position = state["position"]
        distance = position.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        wanted = (
            SPEED * self._directions * _left_of(position) + LANE_PULL * (self._lanes - distance) * position
        ) / distance
        away = position.unsqueeze(2) - position.unsqueeze(1)
        apart = away.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        felt = (1 - apart / REACH).clamp(min=0) * state["present"].view(-1, 1, OBJECTS, 1)
        push = STEERING * (wanted - state["velocity"]) + (self._repulsion * felt.square() * away / apart).sum(2)
        return push.clamp(-MAX_PUSH, MAX_PUSH)


def _unit(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin()], -1)


def _left_of(vector: Tensor) -> Tensor:
    return torch.stack([-vector[..., 1], vector[..., 0]], -1)

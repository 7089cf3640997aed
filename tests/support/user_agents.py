"""Agents as users write them: one with its own replay, and some that change a part of PPO."""

from collections import deque

import numpy as np
import torch

import rollhouse
from rollhouse.agents.ppo.agent import PPO


class Left(rollhouse.Policy):
    def act(self, step, memory, key, greedy):
        return rollhouse.Decision(torch.zeros_like(key), record={"obs": step.obs})


class Hoarder(rollhouse.Agent):
    transient = ("scratch",)

    def __init__(self, config, policy, env):
        super().__init__(config, policy, env)
        self.replay, self.recent, self.visits = {"obs": torch.zeros(4)}, deque(maxlen=5), np.zeros(1)
        self.updates, self.scratch = 0, torch.zeros(1)

    @classmethod
    def build_policy(cls, config, spec):
        return Left()

    def update(self, rollout, steps):
        obs = rollout["obs"].abs()
        self.replay["obs"] += obs.sum((0, 1))
        self.recent.append((obs[0], steps))
        self.visits += 1
        self.grown = torch.cat([getattr(self, "grown", obs[:0]), obs])
        parts = self.replay["obs"], *(kept for kept, _ in self.recent), self.grown, self.visits
        return {"hoard": sum(float(part.sum()) for part in parts)}


class Contrary(PPO):
    def loss(self, batch, critic_only=False):
        loss, metrics = super().loss(batch, critic_only)
        return -loss, metrics

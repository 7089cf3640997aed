"""MDPs small enough to solve by hand, and features for them."""

import torch
from gymnasium import spaces

import rollhouse
from rollhouse.engine import random


class TwoStates(rollhouse.NativeEnv):
    """Starts in state 0. Action a leads to state 1 with the chance `to_second[a]`, and the state sets the reward."""

    def __init__(self, num_envs=1, device="cpu", seed=0, to_second=(0.0,), rewards=(1.0, 0.0), noise=0.0, **limit):
        super().__init__(num_envs, device, seed, **limit)
        self.to_second, self.rewards, self.noise = torch.tensor(to_second), torch.tensor(rewards), noise
        self.observation_space, self.action_space = spaces.Discrete(2), spaces.Discrete(len(to_second))

    def initial(self, key, task):
        return {"state": torch.zeros_like(key)}

    def transition(self, state, actions, key):
        reward = self.rewards[state["state"]] + self.noise * random.normal(random.fold(key, -2), 1)[:, 0]
        following = (random.uniform(key, 1)[:, 0] < self.to_second[actions]).long()
        return {"state": following}, rollhouse.Outcome(reward, following < 0)

    def observe(self, state):
        return state["state"]


def in_first(obs, actions):
    return (obs == 0).float().unsqueeze(1)


def flat(obs, actions):
    return obs

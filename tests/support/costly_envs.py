"""Small envs in which the return pulls against a cost."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rollhouse.engine import random
from rollhouse.engine.native import NativeEnv, Outcome


class Hover(NativeEnv):
    """Height pays, and each step above 0.5 costs `price`. Staying just under it earns about 0.45 a step."""

    def __init__(self, num_envs=1, device="cpu", seed=0, price=1.0, length=50, discrete=False):
        super().__init__(num_envs, device, seed, length)
        self.observation_space, self.price = spaces.Box(-1, 1, (1,)), price
        self.action_space = spaces.Discrete(3, start=-1) if discrete else spaces.Box(-1, 1, ())

    def initial(self, key, task):
        return {"height": random.signed_uniform(key, 1)[:, 0] * 0.1}

    def transition(self, state, actions, key):
        height = (state["height"] + 0.1 * actions + 0.02 * random.signed_uniform(key, 1)[:, 0]).clamp(-1, 1)
        return {"height": height}, Outcome(height, height > 1, (height > 0.5) * self.price)

    def observe(self, state):
        return state["height"].unsqueeze(1)


class Runner(Hover):
    """Speed pays, and now and then causes a crash: by its square, up to one step in twenty."""

    def initial(self, key, task):
        return {"speed": torch.zeros_like(key).float()}

    def transition(self, state, actions, key):
        speed = 0.8 * state["speed"] + 0.1 * (actions + 1)
        crashed = random.uniform(key, 1)[:, 0] < 0.05 * speed.square()
        return {"speed": speed}, Outcome(speed, speed < 0, crashed * self.price)

    def observe(self, state):
        return state["speed"].unsqueeze(1)


class Heater(Hover):
    """Heat pays, and adds up to a fifth to a cost of 5 a step that nothing avoids."""

    def transition(self, state, actions, key):
        heat = (actions + 1) / 2
        return {"height": heat}, Outcome(heat, heat < 0, (5 + heat) * self.price)


class Worn(gym.Env):
    """Action 1 pays. From an env's 40th step it also costs, and only then is there a cost in `info`."""

    observation_space, action_space, age = spaces.Box(0, 1, (1,)), spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        info = {"cost": 1.0} if action and self.age >= 40 else {}
        return np.float32([action]), float(action), False, self.age % 4 == 0, info

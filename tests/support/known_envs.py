"""Envs whose right answers are known."""

import numpy as np
import torch
from gymnasium import spaces

from rollhouse.engine import random
from rollhouse.engine.native import NativeEnv, Outcome
from rollhouse.engine.spaces import layout
from rollhouse.engine.text import Utf8Text, encode_text


class Constant(NativeEnv):
    """One state that pays 1 at each step, until a time limit or, if `terminates`, a true end after as many steps."""

    def __init__(self, num_envs=1, device="cpu", seed=0, terminates=False):
        super().__init__(num_envs, device, seed, 8)
        self.terminates = terminates
        self.observation_space, self.action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def initial(self, key, task):
        return {"count": torch.zeros_like(key)}

    def transition(self, state, actions, key):
        count = state["count"] + 1
        return {"count": count}, Outcome(torch.ones_like(count).float(), (count == 8) & self.terminates)

    def observe(self, state):
        return torch.ones_like(state["count"]).float().unsqueeze(1)


class Counter(Constant):
    """Shows how many steps the episode has taken, and is cut after three."""

    def __init__(self, num_envs=1, device="cpu", seed=0):
        super().__init__(num_envs, device, seed)
        self.max_episode_steps, self.observation_space = 3, spaces.Box(0, 3, (1,))

    def observe(self, state):
        return state["count"].float().unsqueeze(1)


SIGNS = {
    "vector": (spaces.Box(0, 2000, (2,)), [[1000.0, 1000.0], [1000.0, 1000.5]]),
    "discrete": (spaces.Discrete(2, start=-5), [-5, -4]),
    "multi_discrete": (spaces.MultiDiscrete([2, 3], start=[1, -1]), [[1, 1], [1, -1]]),
    "binary": (spaces.MultiBinary(2), [[0, 1], [1, 0]]),
    "image": (spaces.Box(0, 255, (16, 20, 3), np.uint8), [np.full((16, 20, 3), shade) for shade in (0, 255)]),
    "stacked": (spaces.Box(0, 255, (2, 20, 20), np.uint8), [np.full((2, 20, 20), shade) for shade in (0, 255)]),
    "text": (Utf8Text(24), encode_text(["take the red one", "take the grüne one"], 24)),
}
ANSWERS = {
    "discrete": (spaces.Discrete(3, start=-1), [-1, 1]),
    "multi_discrete": (spaces.MultiDiscrete([2, 4], start=[0, 3]), [[0, 6], [1, 3]]),
    "binary": (spaces.MultiBinary(2), [[0, 1], [1, 0]]),
    "box": (spaces.Box(10, 20, (1, 2)), [[[10.0, 17.0]], [[20.0, 13.0]]]),
}


class Signal(NativeEnv):
    """One of two signs, and a reward for the action that goes with it. With a `delay`, only the first step shows it."""

    def __init__(self, num_envs=1, device="cpu", seed=0, sign="vector", answer="discrete", delay=0):
        super().__init__(num_envs, device, seed)
        (seen, signs), (self.action_space, answers) = SIGNS[sign], ANSWERS[answer]
        self.observation_space = spaces.Dict(sign=seen, noise=spaces.Box(0, 1, (1,))) if sign != "text" else seen
        self.signs = torch.tensor(np.array(signs), dtype=layout(seen).torch_dtype, device=self.device)
        self.answers, self.delay = torch.tensor(answers, device=self.device), delay
        self.bare = sign == "text"

    def initial(self, key, task):
        return {
            "bit": random.integers(key, 1, 2)[:, 0],
            "count": torch.zeros_like(key),
            "noise": random.uniform(key + 1, 1),
        }

    def transition(self, state, actions, key):
        error = (actions - self.answers[state["bit"]]).abs().reshape(len(key), -1).float()
        last = state["count"] == self.delay
        outcome = Outcome(-error.mean(1) * last, last, success=last & (error.amax(1) < 1))
        return state | {"count": state["count"] + 1}, outcome

    def observe(self, state):
        sign = self.signs[state["bit"] * (state["count"] == 0)]
        return sign if self.bare else {"noise": state["noise"], "sign": sign}

    def expert_action(self, expert=None):
        return self.answers[self.state["bit"]]


class Toll(NativeEnv):
    """Eight steps. At each, the fast lane pays 1 and costs `price`; with continuous actions, by the share taken."""

    def __init__(self, num_envs=1, device="cpu", seed=0, continuous=False, price=1.0):
        super().__init__(num_envs, device, seed, 8)
        self.observation_space, self.price = spaces.Box(0, 1, (1,)), price
        self.action_space = spaces.Box(0, 1, ()) if continuous else spaces.Discrete(2)

    def initial(self, key, task):
        return {"lane": torch.zeros_like(key).float()}

    def transition(self, state, actions, key):
        lane = actions.float()
        return {"lane": lane}, Outcome(lane, lane < 0, lane * self.price)

    def observe(self, state):
        return state["lane"].unsqueeze(1)

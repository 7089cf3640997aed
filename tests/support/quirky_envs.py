"""Outside envs that give costs, masks and pictures in the many ways that real ones do."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Late(gym.Env):
    """Episodes of three steps. From its `start`th step in all, which no trial episode reaches, `info` is given."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(3)

    def __init__(self, info=None, start=5):
        self.info, self.start, self.lived = info or {"cost": 2.0, "success": True}, start, 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), self.given() if "action_mask" in self.info else {}

    def step(self, action):
        assert self.given().get("action_mask", [1, 1, 1])[action]
        self.steps, self.lived = self.steps + 1, self.lived + 1
        return np.float32([self.steps]), 1.0, self.steps == 3, False, self.given()

    def given(self):
        return dict(self.info) if self.lived >= self.start else {}


class Arcade(Late):
    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        return obs, 7.0, terminated, truncated, {}


def clipped_arcade():
    return gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(Arcade()), -1.0, 1.0)


class Slots(gym.Env):
    """Of three bits, one must be off and one on in each step. It refuses an action that disobeys."""

    observation_space, action_space = spaces.Discrete(3), spaces.MultiBinary(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.off = int(self.np_random.integers(3))
        return self.off, {}

    def step(self, action):
        assert (action[self.off], action[self.off - 1]) == (0, 1)
        return self.reset()[0], 1.0, True, False, {}

    def action_masks(self):
        pairs = np.ones((3, 2), bool)
        pairs[self.off, 1] = pairs[self.off - 1, 0] = False
        return pairs.ravel().tolist()


class Pair(ParallelEnv):
    metadata = {"name": "pair"}
    possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {"a": {}, "b": None}

    def step(self, actions):
        never = dict.fromkeys(self.agents, False)
        obs, infos = self.reset()
        return obs, dict.fromkeys(self.agents, 0.0), never, never, infos


class Spot(gym.Env):
    """A bright square lies in the left or the right half, and naming the half pays 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(16, 16), high=1.0, dtype="float32"):
        self.observation_space = spaces.Box(0, high, shape, np.dtype(dtype).type)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, row, column = self.np_random.integers([2, 14, 6])
        frame, column = np.zeros_like(self.observation_space.high), column + 8 * self.side
        frame[row : row + 2, column : column + 2] = self.observation_space.high.max()
        return frame, {}

    def step(self, action):
        return np.zeros_like(self.observation_space.high), float(action == self.side), True, False, {}

    def expert_action(self):
        return self.side

"""Users' wrappers that change the reward, and an env in which return is bought with cost."""

from dataclasses import replace

import gymnasium as gym

import rollhouse


class Scale(rollhouse.Wrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = float(factor)

    def transform(self, step):
        return replace(step, reward=step.reward * self.factor)


class Task(Scale):
    defines_reward = True


class Twice(rollhouse.Wrapper):
    """Takes two steps for one, and wipes their reward in place."""

    def step(self, actions, active=None):
        self.env.step(actions, active)
        step = self.env.step(actions, active)
        step.reward.zero_()
        return step


class Toll(gym.Env):
    """One step, which pays `pay` and costs as much."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = float(pay)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {"cost": 0.0}

    def step(self, action):
        return 0, self.pay, True, False, {"cost": self.pay}


class Fine(Toll):
    """Mentions its cost and its success only when there is one."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {}

    def step(self, action):
        return 0, self.pay, True, False, {"cost": self.pay, "success": True} if self.pay else {}


def clipped(pay=7.0):
    return gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(Fine(pay)), -1.0, 1.0)

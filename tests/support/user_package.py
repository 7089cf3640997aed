"""An env, a wrapper and an agent as a user would write them: against the public names alone."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from gymnasium import spaces

import rollhouse
from rollhouse.engine import random


class Doors(rollhouse.NativeEnv):
    """The observation shows which door pays, around `offset`."""

    max_episode_steps = 5

    def __init__(self, num_envs=1, device="cpu", seed=0, doors=3, offset=0.0):
        super().__init__(num_envs, device, seed)
        self.doors, self.offset = doors, offset
        self.observation_space = spaces.Box(offset, offset + 1, (doors,))
        self.action_space = spaces.Discrete(doors)

    def initial(self, key, task):
        return {"door": random.integers(key, 1, self.doors)[:, 0]}

    def transition(self, state, actions, key):
        right = actions == state["door"]
        return self.initial(key, None), rollhouse.Outcome(right.float(), torch.zeros_like(right))

    def observe(self, state):
        return torch.nn.functional.one_hot(state["door"], self.doors).float() + self.offset


class Scale(rollhouse.Wrapper):
    def __init__(self, env, factor="1"):
        super().__init__(env)
        self.factor = float(factor)

    def transform(self, step):
        return replace(step, reward=step.reward * self.factor)


class LinearPolicy(rollhouse.Policy):
    def __init__(self, inputs, actions):
        super().__init__()
        self.layer = torch.nn.Linear(inputs, actions)

    def act(self, step, memory, key, greedy):
        logits = self.layer(step.obs)
        action = logits.argmax(-1) if greedy else random.categorical(key, logits)
        return rollhouse.Decision(action, record={"obs": step.obs, "action": action})


@dataclass(kw_only=True)
class ReinforceConfig(rollhouse.Config):
    step_size: float = rollhouse.setting(0.1, "Adam's step size, for 100% of the weights.", low=0)
    baseline: Literal["mean", "none"] = "mean"
    dropout: float = 0.1


class Reinforce(rollhouse.Agent):
    """Uses a stock optimiser, and draws from torch's own generator."""

    Config = ReinforceConfig
    action_spaces = (spaces.Discrete,)

    def __init__(self, config, policy, env):
        super().__init__(config, policy, env)
        self.optimizer = torch.optim.Adam(policy.parameters(), config.step_size)

    @classmethod
    def build_policy(cls, config, spec):
        return LinearPolicy(spec.observation_space.shape[0], int(spec.action_space.n))

    def update(self, rollout, steps):
        logits = self.policy.layer(torch.nn.functional.dropout(rollout["obs"], self.config.dropout))
        log_prob = logits.log_softmax(-1).gather(-1, rollout["action"].unsqueeze(-1)).squeeze(-1)
        baseline = rollout["reward"].mean() if self.config.baseline == "mean" else 0
        loss = -(log_prob * (rollout["reward"] - baseline)).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss/policy": loss}


class Unfinished(rollhouse.Agent):
    pass


class Scheduled(Reinforce):
    def __init__(self, config, policy, env):
        super().__init__(config, policy, env)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)


class Undecorated(Reinforce):
    class Config(ReinforceConfig):
        momentum: float = 0.9


class Unbuilt(rollhouse.NativeEnv):
    pass


class Seedless(Doors):
    def __init__(self, num_envs=1, device="cpu"):
        super().__init__(num_envs, device)


class Spaceless(Doors):
    def __init__(self, num_envs=1, device="cpu", seed=0):
        rollhouse.NativeEnv.__init__(self, num_envs, device, seed)


class Misshapen(Doors):
    def observe(self, state):
        return state["door"].float()


class Derived(Reinforce):
    @dataclass(kw_only=True)
    class Config(ReinforceConfig):
        floor: float = 0.0

        def __post_init__(self):
            super().__post_init__()
            self.floor = self.floor or self.step_size / 2

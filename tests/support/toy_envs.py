"""Small native envs that fill every optional field of `Step`."""

import numpy as np
import torch
from gymnasium import spaces

from rollhouse.engine import random
from rollhouse.engine.native import NativeEnv, Outcome
from rollhouse.engine.team import Team
from rollhouse.engine.text import Utf8Text, encode_text

ORDERS = ("go left", "nach rechts, bitte schön", "左へ")
LAST_CELL = 6


class Corridor(NativeEnv):
    """Walk to the end that the text names. The walker sometimes slips, and standing still has a cost."""

    max_episode_steps = 7
    task_splits = ("english", "german", "japanese")
    action_names = ("left", "wait", "right")
    render_modes = ("rgb_array", "ansi", "top_down")

    def __init__(self, num_envs=1, device="cpu", seed=0, max_episode_steps=None):
        super().__init__(num_envs, device, seed, max_episode_steps)
        self.observation_space = spaces.Dict(
            cell=spaces.Discrete(LAST_CELL + 1),
            order=Utf8Text(32, "".join(ORDERS)),
            rgb=spaces.Box(0, 255, (36, 36, 3), np.uint8),
        )
        self.action_space = spaces.Discrete(3)
        self.orders = torch.from_numpy(encode_text(ORDERS, 32)).to(self.device)
        # Noise, which JPEG can't keep.
        frames = np.random.default_rng(0).integers(0, 256, (LAST_CELL + 1, 36, 36, 3), np.uint8)
        self.frames = torch.from_numpy(frames).to(self.device)

    def initial(self, key, task):
        drawn = random.integers(key, 2, 3)
        task = drawn[:, 0] if task is None else torch.where(task >= 0, task, drawn[:, 0])
        return {"task": task, "cell": drawn[:, 1] + 2}

    def transition(self, state, actions, key):
        slipped = random.uniform(key, 1)[:, 0] < 0.1
        cell = (state["cell"] + torch.where(slipped, 0, actions - 1)).clamp(0, LAST_CELL)
        success = cell == (state["task"] == 1) * LAST_CELL
        outcome = Outcome(success.float() - 0.125, success, (actions == 1).float(), success, self.idle_extras(state))
        return state | {"cell": cell}, outcome

    def observe(self, state):
        return {"cell": state["cell"], "order": self.orders[state["task"]], "rgb": self.frames[state["cell"]]}

    def legal_actions(self, state):
        return torch.stack([state["cell"] > 0, state["cell"] % 2 == 0, state["cell"] < LAST_CELL], -1)

    def idle_extras(self, state):
        return {"task": state["task"]}

    def expert_action(self, expert=None):
        return (self.state["task"] == 1) * 2

    def render(self, index=0, mode="rgb_array"):
        cell = int(self.state["cell"][index])
        return "." * cell + "@" if mode == "ansi" else self.frames[cell].cpu().numpy()


class Relay(NativeEnv):
    """Three agents with unequal spaces. Each leaves when its fuel is spent, and the last may run out of time."""

    max_episode_steps = 5

    def __init__(self, num_envs=1, device="cpu", seed=0, max_episode_steps=None):
        super().__init__(num_envs, device, seed, max_episode_steps)
        self.team = Team(
            ("scout", "driver", "anchor"),
            tuple(spaces.Box(-9, 9, (width,), np.float32) for width in (2, 3, 3)),
            (spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (2,), np.float32), spaces.Discrete(2)),
        )
        self.observation_space, self.action_space = self.team.observation_space, self.team.action_space
        self.state_space = spaces.Box(0, 9, (3,), np.float32)
        self.least_fuel = torch.tensor([1, 2, 4], device=self.device)

    def initial(self, key, task):
        fuel = self.least_fuel + random.integers(key, 3, 3)
        return {"fuel": fuel, "last": torch.zeros_like(fuel, dtype=torch.float32)}

    def transition(self, state, actions, key):
        acting = state["fuel"] > 0
        fuel, last = state["fuel"] - acting.long(), actions[..., 0].clamp(-1, 1) * acting
        return {"fuel": fuel, "last": last}, Outcome((last + 2) * acting, (fuel == 0).all(-1), cost=last.abs())

    def observe(self, state):
        padding = (self.least_fuel > 1).float().expand_as(state["last"])
        return torch.stack([state["fuel"].float(), state["last"], padding], -1)

    def legal_actions(self, state):
        fuel = state["fuel"]
        scout = self.least_fuel == 1
        return torch.stack([fuel % 2 == 0, fuel >= 0, scout.expand_as(fuel)], -1)

    def global_state(self, state):
        return state["fuel"].float()

    def living_agents(self, state):
        return state["fuel"] > 0

    def expert_action(self, expert=None):
        return torch.ones(self.num_envs, 3, 2, device=self.device)

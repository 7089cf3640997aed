"""One outside env, bound to one row of a batch's arrays: `Solo` for Gymnasium's API, `Squad` for PettingZoo's."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollhouse.engine.spaces import ROOT, Arrays, Space, choice_count
from rollhouse.engine.text import decode_text
from rollhouse.envs.external import values
from rollhouse.envs.external.locomotion import quick_step
from rollhouse.envs.external.nethack import NetHack
from rollhouse.envs.external.profile import Profile, group
from rollhouse.envs.external.values import ContractError, Writer, number
from rollhouse.llm_bridges.captions import CAPTION, encode_captions

Row = int | tuple[int, int]


class Adapter(ABC):
    """`reset` and `step` write the row's view. `step` also writes its outcome, into a row that has been zeroed."""

    def __init__(self, env: Any, profile: Profile, arrays: Arrays, row: int, limit: int | None) -> None:
        self.env, self.profile, self.arrays, self.row = env, profile, arrays, row
        self._limit, self._elapsed = limit or math.inf, 0
        self._extras = [(key, array) for key, array in group("extras", arrays).items() if key != CAPTION]
        self._unexpected = {
            *(() if profile.has_cost else ["cost"]),
            *(() if profile.has_caption else [CAPTION]),
            *(() if profile.has_success else values.SUCCESS_KEYS),
        }
        if profile.state_space is not None:
            self._state = Writer("state", profile.state_space, {ROOT: arrays["state"]})

    @abstractmethod
    def reset(self, seed: int | None) -> None: ...

    @abstractmethod
    def step(self) -> bool:
        """Take the row's action, and say whether the episode ended."""

    @abstractmethod
    def write_expert_action(self, expert: str | None) -> None: ...

    def _ask_expert(self, expert: str | None) -> Any:
        return attribute(self.env, "expert_action")(*([] if expert is None else [expert]))

    def _write_state(self) -> None:
        if self.profile.state_space is not None:
            self._state.write(self.row, attribute(self.env, "state")())

    def _write_outcome(self, row: Row, reward: Any, cost: Any, info: Mapping[str, Any]) -> None:
        self.arrays["reward"][row] = number("reward", reward)
        if self.profile.has_cost:
            self.arrays["cost"][row] = number("cost", info.get("cost", 0) if cost is None else cost)
        if not info:
            return
        if self.profile.has_success and values.succeeded(info):
            self.arrays["success"][self.row] = True
        if self.profile.has_caption and (caption := _caption(info.get(CAPTION))):
            self.arrays[f"extras/{CAPTION}"][self.row] = encode_captions([caption])[0]
        for key, array in self._extras:
            value = info.get(key)
            if isinstance(value, values.NUMBERS):
                array[row] = value
        if not self._unexpected.isdisjoint(info):
            key = self._unexpected.intersection(info).pop()
            self._unexpected.clear()
            warnings.warn(
                f"info[{key!r}] is ignored, as the env's first steps lacked it; give it on every step", stacklevel=1
            )

    def _write_mask(self, row: Row, space: Space, mask: Any, acts: bool) -> None:
        target = self.arrays["action_mask"][row][: choice_count(space)]
        if mask is None or not acts or not target.size:
            target[:] = True
            return
        target[:] = values.flat_mask(mask, space)
        parts = np.split(target, space.nvec.cumsum()[:-1]) if isinstance(space, spaces.MultiDiscrete) else [target]
        if not all(part.any() for part in parts):
            raise ContractError("returned an action mask with no legal action")


class Solo(Adapter):
    def __init__(self, env: Any, profile: Profile, arrays: Arrays, row: int, limit: int | None) -> None:
        super().__init__(env, profile, arrays, row, limit)
        self._obs: Writer | None = Writer("observation", profile.observation_space, group("obs", arrays))
        if isinstance(env, NetHack) and env.draw_into({key: rows[row] for key, rows in group("obs", arrays).items()}):
            self._obs = None
        self._step = quick_step(env) or env.step
        self._actions, self._action_dtype = arrays["actions"], profile.action_space.dtype
        self._discrete = isinstance(profile.action_space, spaces.Discrete)

    def reset(self, seed: int | None) -> None:
        self._elapsed = 0
        self._write_view(*values.unpack_reset(self.env.reset(seed=seed)), acts=True)

    def step(self) -> bool:
        row = self.row
        action = self._actions[row] if self._discrete else np.array(self._actions[row], self._action_dtype)
        obs, reward, cost, terminated, truncated, info = values.unpack_step(self._step(action))
        self._elapsed += 1
        ended = bool(terminated or truncated or self._elapsed >= self._limit)
        self._write_outcome(row, reward, cost, info)
        self._write_view(obs, info, acts=not ended)
        if ended:
            self.arrays["terminated" if terminated else "truncated"][row] = True
        return ended

    def write_expert_action(self, expert: str | None) -> None:
        writer = Writer("expert action", self.profile.action_space, {ROOT: self.arrays["expert"]})
        writer.write(self.row, self._ask_expert(expert))

    def _write_view(self, obs: Any, info: Mapping[str, Any], acts: bool) -> None:
        if self._obs is not None:
            self._obs.write(self.row, obs)
        self._write_state()
        if self.profile.has_mask:
            self._write_mask(self.row, self.profile.action_space, values.find_mask(obs, info), acts)


class Squad(Adapter):
    def __init__(self, env: Any, profile: Profile, arrays: Arrays, row: int, limit: int | None) -> None:
        super().__init__(env, profile, arrays, row, limit)
        assert profile.team is not None
        self._team, self._obs = profile.team, group("obs", arrays)
        self._ids = list(env.possible_agents)  # these need not be text, unlike the team's names
        self._acting: list[tuple[int, Any]] = []

    def reset(self, seed: int | None) -> None:
        self._elapsed = 0
        observations, infos = values.unpack_reset(self.env.reset(seed=seed))
        self._acting = [(agent, name) for agent, name in enumerate(self._ids) if name in self.env.agents]
        if not self._acting:
            raise ContractError("has no agents after reset")
        self._write_view(observations, infos, self._acting)

    def step(self) -> bool:
        row, acted = self.row, self._acting
        actions = {name: self._team.decode_action(self.arrays["actions"][row], agent) for agent, name in acted}
        observations, rewards, costs, terminations, truncations, infos = values.unpack_step(self.env.step(actions))
        self._elapsed += 1
        for agent, name in acted:
            cost = costs.get(name, 0) if isinstance(costs, Mapping) else costs
            self._write_outcome((row, agent), rewards.get(name, 0), cost, infos.get(name, {}))
        self._acting = [
            (agent, name)
            for agent, name in enumerate(self._ids)
            if name in self.env.agents and not (terminations.get(name) or truncations.get(name))
        ]
        ended = not self._acting or self._elapsed >= self._limit
        cut_short = []
        if ended:
            cut_short = self._acting + [
                (agent, name) for agent, name in acted if truncations.get(name) and not terminations.get(name)
            ]
            self.arrays["truncated" if cut_short else "terminated"][row] = True
            self.arrays["final_alive"][row, [agent for agent, _ in cut_short]] = True
            self._acting = []
        self._write_view(observations, infos, self._acting + cut_short)
        return ended

    def write_expert_action(self, expert: str | None) -> None:
        actions = self._ask_expert(expert)
        self.arrays["expert"][self.row] = self._team.encode_actions({str(name): actions[name] for name in actions})

    def _write_view(self, observations: Any, infos: Any, living: list[tuple[int, Any]]) -> None:
        """`living` are the agents that act next or, at an episode's end, those that could have."""
        alive = self.arrays["alive"][self.row]
        alive[:] = False
        for agent, name in living:
            if name not in observations:
                raise ContractError(f"returned no observation for agent {name!r}")
            alive[agent] = True
        for key, array in values.team_observations(self._team, observations).items():
            self._obs[key][self.row] = array
        self._write_state()
        for agent, name in enumerate(self._ids) if self.profile.has_mask else ():
            mask = values.find_mask(observations.get(name), infos.get(name, {}))
            self._write_mask((self.row, agent), self._team.action_spaces[agent], mask, (agent, name) in self._acting)


def _caption(value: Any) -> str | None:
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        return decode_text(value)
    if not isinstance(value, str | None):
        raise ContractError(f"returned a caption that is not text: {value!r:.80}")
    return value


def adapter_class(env: Any) -> type[Solo | Squad]:
    return Solo if isinstance(env, gym.Env) else Squad


def innermost(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def attribute(env: Any, name: str) -> Any:
    """The attribute of `env` or of an env that it wraps, or else None."""
    if isinstance(env, gym.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, getattr(innermost(env), name, None))

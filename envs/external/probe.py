"""Learns an env's `Profile` from a trial episode, played on a spare copy."""

import contextlib
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from rollhouse.engine.joined_actions import join_actions
from rollhouse.engine.mask_forms import MASK_ATTRIBUTES, MASK_KEYS, carried_mask
from rollhouse.engine.spaces import (
    ACTION_SPACES,
    Codec,
    Space,
    check_action_space,
    choice_count,
    leaves,
    original,
    sampling_mask,
)
from rollhouse.engine.team import Team
from rollhouse.envs.external import values
from rollhouse.envs.external.attributes import MaskAttribute, attribute, find_mask, innermost
from rollhouse.envs.external.builder import EnvBuilder
from rollhouse.envs.external.failures import wrap_errors
from rollhouse.envs.external.profile import Profile
from rollhouse.llm_bridges.captions import CAPTION

# Some envs report success or cost only at the end of an episode. The trial runs on within these limits, so that most
# envs have all their fields from the first step.
_MAX_STEPS, _MAX_CPU_SECONDS, _MAX_SECONDS = 1000, 0.25, 1.0
_RESERVED_KEYS = ("cost", CAPTION, "TimeLimit.truncated", "", ".", *MASK_KEYS, *values.SUCCESS_KEYS)
_SINGLE = ""
_WITHOUT_COSTS = ("gymnasium.envs.", "gymnasium.wrappers.")  # modules


def probe(builder: EnvBuilder, seed: int, before_step: Callable[[], None], keep: list[Any] | None = None) -> Profile:
    """The env's profile. Errors are attributed to env 0, whose seed the trial uses.

    A copy that was slow to start goes into `keep`, to become env 0.
    """
    with wrap_errors(builder, 0, "construction", keep_input_errors=True):
        env = builder.build()
    try:
        with wrap_errors(builder, 0, "construction", keep_input_errors=True):
            profile = _declared(env, builder)
        with wrap_errors(builder, 0, "reset"):
            trial = _Trial(env, profile, seed)
        # A step that fails here will fail in the batch too, where the error can name the right env.
        with contextlib.suppress(Exception, SystemExit):
            trial.play(before_step)
        if profile.is_exclusive and keep is not None:
            keep.append(env)
        return profile
    finally:
        with contextlib.suppress(Exception):
            if not keep:
                env.close()


def _declared(env: Any, builder: EnvBuilder) -> Profile:
    if isinstance(env, gym.Env):
        leaves(env.observation_space)
        profile = Profile(env.observation_space, join_actions(env.action_space))
        check_action_space(profile.action_space)
    else:
        ids = env.possible_agents
        team = Team(tuple(map(str, ids)), tuple(map(env.observation_space, ids)), tuple(map(env.action_space, ids)))
        profile = Profile(team.observation_space, team.action_space, team)
    metadata = getattr(env, "metadata", None) or {}
    profile.render_modes = tuple(mode for mode in ("rgb_array", "ansi") if mode in metadata.get("render_modes", ()))
    profile.render_fps = round(metadata.get("render_fps") or profile.render_fps)
    profile.may_have_cost = not _is_builtin(env)
    profile.has_expert = callable(attribute(env, "expert_action"))
    names, space = attribute(env, "action_names"), profile.action_space
    if isinstance(names, list | tuple) and not profile.team and space == spaces.Discrete(len(names) or 1):
        profile.action_names = tuple(map(str, names))
    profile.is_exclusive = attribute(env, "is_exclusive") is True
    profile.measures = tuple(attribute(env, "episode_measures") or ())
    limits = [
        builder.max_episode_steps,
        getattr(getattr(getattr(env, "single_agent_env", env), "spec", None), "max_episode_steps", None),
        attribute(env, "max_episode_steps"),
        getattr(innermost(env), "max_cycles", None),
    ]
    profile.max_episode_steps = min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)
    return profile


def _is_builtin(env: Any) -> bool:
    inner_too = not isinstance(env, gym.Wrapper) or _is_builtin(env.env)
    return type(env).__module__.startswith(_WITHOUT_COSTS) and inner_too


def _state_space(env: Any) -> Space | None:
    declared, read = attribute(env, "state_space"), attribute(env, "state")
    is_inherited = getattr(read, "__func__", None) is ParallelEnv.state
    if not callable(read) or is_inherited or (declared is None and isinstance(env, gym.Env)):
        return None
    try:
        state = read()
    except NotImplementedError:
        return None
    except (AttributeError, TypeError):
        if callable(getattr(innermost(env), "state", None)):
            raise
        return None  # a wrapper's `state` method called what is only an attribute, or nothing, beneath it
    if isinstance(declared, ACTION_SPACES):
        return declared
    return spaces.Box(-np.inf, np.inf, state.shape, np.float32) if isinstance(state, np.ndarray) else None


class _Trial:
    """Plays random legal actions, and notes the optional fields that appear. A lone agent counts as a team of one."""

    def __init__(self, env: Any, profile: Profile, seed: int) -> None:
        self.env, self.profile = env, profile
        self.spaces: dict[Any, Space] = {_SINGLE: profile.action_space}
        if profile.team:
            self.spaces = dict(zip(env.possible_agents, profile.team.action_spaces, strict=True))
        self.spaces = copy.deepcopy(self.spaces)
        for space in self.spaces.values():
            space.seed(seed)
        obs, info = values.unpack_reset(env.reset(seed=seed))
        self._inspect(obs, info)
        with contextlib.suppress(Exception):  # the batch's own reset says what is wrong
            team = profile.team
            first = values.team_observations(team, obs) if team else Codec(profile.observation_space).encode(obs)
            profile.first_obs = copy.deepcopy(first)
        profile.state_space = _state_space(env)

    def play(self, before_step: Callable[[], None]) -> None:
        started, cpu_started, durations = time.perf_counter(), time.process_time(), []
        for step in range(min(_MAX_STEPS, self.profile.max_episode_steps or _MAX_STEPS)):
            actions = {name: self._sample(name) for name in (self.env.agents if self.profile.team else [_SINGLE])}
            before_step()
            before = time.perf_counter()
            result = self.env.step(actions if self.profile.team else actions[_SINGLE])
            durations.append(time.perf_counter() - before)
            obs, _, cost, terminated, truncated, info = values.unpack_step(result)
            for own in cost.values() if self.profile.team and isinstance(cost, dict) else [cost]:
                self._inspect_cost(own)
            ended = not self.env.agents if self.profile.team else terminated or truncated
            self._inspect(obs, info, collect_extras=step == 0, ended=ended)
            overdue = time.process_time() - cpu_started > _MAX_CPU_SECONDS or before - started > _MAX_SECONDS
            if ended or overdue:
                break
        self.profile.seconds_per_step = statistics.median(durations)

    def _inspect(self, obs: Any, info: Any, collect_extras: bool = False, ended: bool = False) -> None:
        profile = self.profile
        observations, infos = (obs, info) if profile.team else ({_SINGLE: obs}, {_SINGLE: info})
        self.masks: dict[Any, Any] = {}
        for name, space in self.spaces.items():
            own = values.agent_info(infos, name)
            self._inspect_cost(own.get("cost"))
            profile.has_caption |= CAPTION in own
            given = {"success": values.success(own), "score": values.score(own)}
            profile.reported |= {field for field, value in given.items() if value is not None}
            if choice_count(space) and not ended and (not profile.team or name in self.env.agents):
                self._inspect_mask(name, observations.get(name), own)
            if collect_extras:
                numbers = {key for key in own if isinstance(key, str) and isinstance(own[key], values.NUMBERS)}
                profile.extras = sorted(numbers.union(profile.extras).difference(_RESERVED_KEYS))

    def _inspect_cost(self, cost: Any) -> None:
        if cost is not None and values.finite(cost) is None:
            self.profile.bad_cost = values.bad_cost(cost)
        elif cost is not None:
            self.profile.reported.add("cost")

    def _inspect_mask(self, name: Any, obs: Any, info: Any) -> None:
        profile, env = self.profile, self.env
        if profile.mask_attribute is None:
            # `action_masks` is MaskablePPO's contract, so it wins over a mask in the info. Other names don't.
            is_carried = "action_mask" in profile.reported or carried_mask(obs, info) is not None
            profile.mask_attribute = MaskAttribute.of(env, MASK_ATTRIBUTES[:1] if is_carried else MASK_ATTRIBUTES)
        owner = (env.observation_space(name), name) if profile.team else (env.observation_space,)
        if (mask := find_mask(env, profile.mask_attribute, obs, info, *owner)) is not None:
            self.masks[name] = mask
        if mask is not None or profile.mask_attribute is not None:
            profile.reported.add("action_mask")

    def _sample(self, name: Any) -> Any:
        space = self.spaces[name]
        if name not in self.masks:
            return original(space).sample()
        return original(space).sample(sampling_mask(space, values.mask_row(self.masks[name], space)))

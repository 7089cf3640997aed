"""Learns an env's `Profile` from a trial episode, played on a copy that is then thrown away."""

import contextlib
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollhouse.engine.mask_forms import MASK_ATTRIBUTES, MASK_KEYS, carried_mask
from rollhouse.engine.spaces import ACTION_SPACES, Codec, Space, check_action_space, choice_count, leaves, sampling_mask
from rollhouse.engine.team import Team
from rollhouse.envs.external import values
from rollhouse.envs.external.attributes import MaskAttribute, attribute, find_mask, innermost
from rollhouse.envs.external.failures import blaming
from rollhouse.envs.external.profile import Profile
from rollhouse.envs.external.recipe import Recipe
from rollhouse.llm_bridges.captions import CAPTION

# Some envs report success or cost only when an episode ends. The trial goes on while that is cheap, so that most
# envs' steps have the same fields from the first.
_MOST_STEPS, _MOST_CPU_SECONDS, _MOST_SECONDS = 1000, 0.25, 1.0
_RESERVED_KEYS = ("cost", CAPTION, "TimeLimit.truncated", "", ".", *MASK_KEYS, *values.SUCCESS_KEYS)
_SOLO = ""
_WITHOUT_COSTS = ("gymnasium.envs.", "gymnasium.wrappers.")  # modules


def probe(recipe: Recipe, seed: int, before_step: Callable[[], None]) -> Profile:
    """Failures are put down to env 0, whose seed the trial has."""
    with blaming(recipe, 0, "construction", spare_input_errors=True):
        env = recipe.build()
    try:
        with blaming(recipe, 0, "construction", spare_input_errors=True):
            profile = _declared(env, recipe)
        with blaming(recipe, 0, "reset"):
            trial = _Trial(env, profile, seed)
        # A step that fails here will fail in the batch too, where the error can name the right env.
        with contextlib.suppress(Exception, SystemExit):
            trial.play(before_step)
        return profile
    finally:
        with contextlib.suppress(Exception):
            env.close()


def _declared(env: Any, recipe: Recipe) -> Profile:
    if isinstance(env, gym.Env):
        leaves(env.observation_space)
        check_action_space(env.action_space)
        profile = Profile(env.observation_space, env.action_space)
    else:
        ids = env.possible_agents
        team = Team(tuple(map(str, ids)), tuple(map(env.observation_space, ids)), tuple(map(env.action_space, ids)))
        profile = Profile(team.observation_space, team.action_space, team)
    metadata = getattr(env, "metadata", None) or {}
    profile.render_modes = tuple(mode for mode in ("rgb_array", "ansi") if mode in metadata.get("render_modes", ()))
    profile.render_fps = round(metadata.get("render_fps") or profile.render_fps)
    profile.may_have_cost = not _is_gymnasiums_own(env)
    profile.has_expert = callable(attribute(env, "expert_action"))
    limits = [
        recipe.max_episode_steps,
        getattr(getattr(getattr(env, "single_agent_env", env), "spec", None), "max_episode_steps", None),
        attribute(env, "max_episode_steps"),
        getattr(innermost(env), "max_cycles", None),
    ]
    profile.max_episode_steps = min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)
    return profile


def _is_gymnasiums_own(env: Any) -> bool:
    return type(env).__module__.startswith(_WITHOUT_COSTS) and (
        not isinstance(env, gym.Wrapper) or _is_gymnasiums_own(env.env)
    )


def _state_space(env: Any) -> Space | None:
    declared, read = attribute(env, "state_space"), attribute(env, "state")
    if not callable(read) or (declared is None and isinstance(env, gym.Env)):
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
        own = (
            {name: env.action_space(name) for name in env.possible_agents}
            if profile.team
            else {_SOLO: env.action_space}
        )
        self.spaces: dict[Any, Space] = copy.deepcopy(own)
        for space in self.spaces.values():
            space.seed(seed)
        obs, info = values.unpack_reset(env.reset(seed=seed))
        self._see(obs, info)
        with contextlib.suppress(Exception):  # the batch's own reset says what is wrong
            team = profile.team
            first = values.team_observations(team, obs) if team else Codec(profile.observation_space).encode(obs)
            profile.first_obs = copy.deepcopy(first)
        profile.state_space = _state_space(env)

    def play(self, before_step: Callable[[], None]) -> None:
        started, cpu_started, durations = time.perf_counter(), time.process_time(), []
        for step in range(min(_MOST_STEPS, self.profile.max_episode_steps or _MOST_STEPS)):
            actions = {name: self._sample(name) for name in (self.env.agents if self.profile.team else [_SOLO])}
            before_step()
            before = time.perf_counter()
            result = self.env.step(actions if self.profile.team else actions[_SOLO])
            durations.append(time.perf_counter() - before)
            obs, _, cost, terminated, truncated, info = values.unpack_step(result)
            for own in cost.values() if self.profile.team and isinstance(cost, dict) else [cost]:
                self._see_cost(own)
            ended = not self.env.agents if self.profile.team else terminated or truncated
            self._see(obs, info, collect_extras=step == 0, ended=ended)
            overdue = time.process_time() - cpu_started > _MOST_CPU_SECONDS or before - started > _MOST_SECONDS
            if ended or overdue:
                break
        self.profile.seconds_per_step = statistics.median(durations)

    def _see(self, obs: Any, info: Any, collect_extras: bool = False, ended: bool = False) -> None:
        profile = self.profile
        observations, infos = (obs, info) if profile.team else ({_SOLO: obs}, {_SOLO: info})
        self.masks: dict[Any, Any] = {}
        for name, space in self.spaces.items():
            own = values.agent_info(infos, name)
            self._see_cost(own.get("cost"))
            profile.has_caption |= CAPTION in own
            given = {"success": values.success(own), "score": values.score(own)}
            profile.reported |= {field for field, value in given.items() if value is not None}
            if choice_count(space) and not ended and (not profile.team or name in self.env.agents):
                self._see_mask(name, observations.get(name), own)
            if collect_extras:
                numbers = {key for key in own if isinstance(key, str) and isinstance(own[key], values.NUMBERS)}
                profile.extras = sorted(numbers.union(profile.extras).difference(_RESERVED_KEYS))

    def _see_cost(self, cost: Any) -> None:
        if cost is not None and values.finite(cost) is None:
            self.profile.bad_cost = values.bad_cost(cost)
        elif cost is not None:
            self.profile.reported.add("cost")

    def _see_mask(self, name: Any, obs: Any, info: Any) -> None:
        profile, env = self.profile, self.env
        if profile.mask_attribute is None:
            # An env that has `action_masks` is written for it to be obeyed. The other names are only conventions.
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
            return space.sample()
        return space.sample(sampling_mask(space, values.mask_row(self.masks[name], space)))

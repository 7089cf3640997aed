"""An `EnvBuilder` builds one outside env, in this process or in a worker."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from pettingzoo import AECEnv, ParallelEnv

from rollhouse.envs.external.arguments import check_kwargs, parameters, unknown_argument
from rollhouse.envs.external.atari import atari_game, is_atari
from rollhouse.envs.external.attributes import is_vector_env
from rollhouse.envs.external.habitat_lab import HabitatLab, is_habitat, make_habitat
from rollhouse.envs.external.lookup import importing, missing_package
from rollhouse.envs.external.minigrid import MiniGrid, is_minigrid
from rollhouse.envs.external.nethack import NetHack, is_nethack, nethack_kwargs
from rollhouse.envs.external.old_gym import OldGym
from rollhouse.envs.external.safety import is_safety_spec, make_safety_env
from rollhouse.errors import InputError, RollhouseError

if TYPE_CHECKING:  # workers import this module, and need no torch
    from rollhouse.envs.instances import Template


@dataclass(frozen=True)
class EnvBuilder:
    """A picklable env factory, which turns the usual mistakes into clear errors."""

    name: str
    factory: Callable[..., Any]
    max_episode_steps: int | None = None  # a limit for us to apply
    given: tuple[str, ...] = ()  # the names of the user's arguments
    accepted: dict[str, None] = field(default_factory=dict)  # the names that the env is known to take
    needs_worker: bool = False
    takes_row: bool = False  # the factory takes the index of the env in its batch
    has_threads: bool = False  # its envs run side by side without workers
    is_exclusive: bool = False  # known before the probe: see `Profile`

    def build(self, row: int = 0) -> Any:
        """A Gymnasium env or a PettingZoo parallel env."""
        try:
            env = self.factory(row) if self.takes_row else self.factory()
        except RollhouseError:
            raise
        except Exception as error:
            if explained := self._explained(error):
                raise explained from error
            raise
        if isinstance(env, AECEnv):
            raise InputError(f"{self.name} is a turn-based PettingZoo env; use its parallel_env")
        if is_vector_env(env) or hasattr(env, "autoreset"):
            cause = "a factory without num_envs must make one env. In Python, pass the batch itself"
            raise InputError(f"{self.name} makes a batch of envs; {cause}")
        if isinstance(env, gym.Env):
            if is_minigrid(env):
                return MiniGrid(env)
            return NetHack(env) if is_nethack(type(env.unwrapped)) else env
        if isinstance(env, ParallelEnv) or hasattr(env, "possible_agents"):
            return env
        if all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space")):
            return HabitatLab(env) if is_habitat(env) else OldGym(env)
        raise InputError(f"{self.name} makes a {type(env).__name__}, which is not a Gymnasium, PettingZoo or Gym env")

    def _explained(self, error: Exception) -> InputError | None:
        if advice := missing_package(error):
            return advice
        unexpected = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if isinstance(error, TypeError) and unexpected and unexpected[1] in self.given:
            return unknown_argument(self.name, unexpected[1], self.accepted)
        if self.given:
            given = ", ".join(self.given)
            return InputError(f"{self.name} refuses its arguments ({given}): {type(error).__name__}: {error}")
        return None


def from_factory(name: str, factory: Callable[..., Any], kwargs: dict[str, Any]) -> EnvBuilder:
    """The builder for a class or function that makes one env."""
    accepted, kwargs = dict.fromkeys(parameters(factory)), dict(kwargs)
    limit = kwargs.get("max_episode_steps")
    if "max_episode_steps" not in accepted:
        kwargs.pop("max_episode_steps", None)
    check_kwargs(name, factory, kwargs)
    is_exclusive = getattr(factory, "func", None) is make_habitat
    return EnvBuilder(name, partial(factory, **kwargs), limit, tuple(kwargs), accepted, is_exclusive=is_exclusive)


def from_template(template: "Template", kwargs: dict[str, Any]) -> EnvBuilder:
    """The builder for copies of an instance."""
    return EnvBuilder(template.name, template, kwargs.get("max_episode_steps"), takes_row=True)


def from_spec(spec: EnvSpec, kwargs: dict[str, Any]) -> EnvBuilder:
    """The builder for a registered Gymnasium env."""
    kwargs = dict(kwargs)
    limit = kwargs.pop("max_episode_steps", None)
    if is_safety_spec(spec):
        factory = partial(make_safety_env, spec.id, limit, **kwargs)
        return EnvBuilder(spec.id, factory, given=tuple(kwargs), needs_worker=True)
    if spec.entry_point is None:
        raise InputError(f"{spec.id} is registered only as a vector env")
    # A worker gets the class itself, since it can't import one that a script defines.
    with importing():
        creator: Any = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    given, kwargs = tuple(kwargs), spec.kwargs | kwargs
    if is_atari(creator) and not spec.additional_wrappers:  # those were chosen for the raw env
        game, has_threads = atari_game(spec.id, creator, kwargs, given)
        return EnvBuilder(spec.id, game, limit or spec.max_episode_steps, given, has_threads=has_threads)
    check_kwargs(spec.id, creator, kwargs)
    if is_nethack(creator):
        kwargs = nethack_kwargs(creator, kwargs, limit)
    limit = limit or spec.max_episode_steps
    # Gymnasium's time limit and checker can't unpack a step with a cost, so we do their work. A registered wrapper
    # may repeat actions, though, and then only a limit beneath it counts the right steps.
    inner_limit = limit if spec.additional_wrappers else None
    bare = replace(spec, entry_point=creator, kwargs=kwargs, max_episode_steps=inner_limit)
    bare.disable_env_checker, bare.order_enforce = True, False
    return EnvBuilder(spec.id, partial(gym.make, bare), limit, given, dict.fromkeys(parameters(creator)))

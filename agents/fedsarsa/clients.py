"""The clients' envs as one batch: copies of any env, with different arguments or attributes."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
import torch

from rollhouse.agents.fedsarsa.config import FedSARSAConfig
from rollhouse.engine.env import BatchedEnv
from rollhouse.envs.building import build_env
from rollhouse.envs.external.lookup import look_up
from rollhouse.envs.federated.family import MDPFamily
from rollhouse.envs.federated.joined import ConcatEnv
from rollhouse.envs.registry import make
from rollhouse.envs.wrappers import wrap
from rollhouse.errors import InputError, unknown_name

ATTRIBUTE = "unwrapped."


def arguments_of(config: FedSARSAConfig, client: int) -> dict[str, Any]:
    """Each list of values is spread evenly over the clients, so that neighbours share a value, and a batch."""
    return {name: values[client * len(values) // config.num_envs] for name, values in config.vary.items()}


def number_clients(config: FedSARSAConfig, env: BatchedEnv, clients: Sequence[int]) -> None:
    """In a native family of MDPs client i gets MDP i, unless the env's arguments choose one."""
    if isinstance(env.unwrapped, MDPFamily) and "client" not in config.env_kwargs | config.vary:
        env.unwrapped.assign(torch.tensor(clients))


def build_clients(config: FedSARSAConfig, clients: Sequence[int], device: torch.device) -> BatchedEnv:
    """One batch with a row for each of these `clients`, under the run's wrappers."""
    with ExitStack() as stack:
        parts = []
        for arguments, members in itertools.groupby(clients, partial(arguments_of, config)):
            group = list(members)
            parts.append(stack.enter_context(_build(config, arguments, len(group), str(device))))
            number_clients(config, parts[-1], group)
        joined = wrap(ConcatEnv(parts), config.wrap)
        stack.pop_all()
    return joined


def _build(config: FedSARSAConfig, arguments: Mapping[str, Any], count: int, device: str) -> BatchedEnv:
    attributes = {name.removeprefix(ATTRIBUTE): v for name, v in arguments.items() if name.startswith(ATTRIBUTE)}
    kwargs = config.env_kwargs | {name: v for name, v in arguments.items() if not name.startswith(ATTRIBUTE)}
    if not attributes:
        return build_env(config.env, kwargs, (), count, device)
    spec = look_up(config.env)
    if not isinstance(spec, gym.envs.registration.EnvSpec) or "batched" in spec.kwargs:
        raise InputError(
            f"vary sets attributes only in outside envs with a Gymnasium id; vary {config.env}'s arguments"
        )
    options = {name: kwargs.pop(name) for name in ("workers", "step_timeout") if name in kwargs}
    return make(_Altered(config.env, kwargs, attributes), count, device, **options)


class _Altered:
    """Makes a Gymnasium env and sets its attributes, which is the only way to change the classic tasks' physics."""

    def __init__(self, env_id: str, kwargs: dict[str, Any], attributes: dict[str, Any]) -> None:
        self.__name__, self.kwargs, self.attributes = env_id, kwargs, attributes

    def __call__(self) -> gym.Env[Any, Any]:
        env = gym.make(self.__name__, disable_env_checker=True, **self.kwargs)
        for name, value in self.attributes.items():
            if not hasattr(env.unwrapped, name):
                known = [known for known in vars(env.unwrapped) if not known.startswith("_")]
                raise unknown_name(f"attribute of {self.__name__}:", name, known)
            setattr(env.unwrapped, name, value)
        return env

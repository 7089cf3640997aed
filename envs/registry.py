"""`rollhouse.make`: from an id, a reference, a factory or an instance to a batched env."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import gymnasium as gym
import torch

from rollhouse.engine.device import resolve_device
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.execution import DEFAULT_EXECUTION, Execution, current_execution, executing
from rollhouse.engine.memory import OUTSIDE_ENV, naming_the_size, require_memory, require_room_for_envs
from rollhouse.engine.native import NativeEnv
from rollhouse.engine.spaces import as_dict, layout, leaves
from rollhouse.envs.external.arguments import check_kwargs, parameters
from rollhouse.envs.external.builder import from_factory, from_spec, from_template
from rollhouse.envs.external.lookup import look_up
from rollhouse.envs.instances import Template, is_instance
from rollhouse.envs.snapshots import RECIPES
from rollhouse.errors import InputError, whole_number
from rollhouse.imports import resolve
from rollhouse.objects import label_of

__all__ = ["make", "resolve_device"]

LARGE_BATCH = 1024  #  envs; from this size on, compiling pays for itself
STEP_TIMEOUT = 60.0


def make(
    env: Any,
    num_envs: int | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    workers: int | None = None,
    *,
    step_timeout: float | None = STEP_TIMEOUT,
    compile: bool | None = None,
    _at_most: bool = False,
    **env_kwargs: Any,
) -> BatchedEnv:
    """Build `num_envs` copies of `env` as one batch of tensors on `device` (default: CUDA where there is one).

    `env` is a native id, a Gymnasium id, `module:Id`, `pettingzoo:MODULE`, `habitat:CONFIG`, or a class or factory,
    given itself or as `module:Name`. A factory with a `num_envs` parameter makes a whole `BatchedEnv`; any other makes
    one outside env. An instance is copied, and left as it is. `num_envs` is by default 1, or the size of a vector env
    or batch.

    Two arguments concern outside envs only. `workers` is the number of processes that run them: 0 keeps them in this
    one, and None decides by their cost. `step_timeout` is the seconds that one env may take to step or reset.

    On CUDA a native env's step is a CUDA graph, which is also compiled for a large batch. `compile=True` compiles it
    for any batch, and `compile=False` runs it eagerly.
    """
    env = Template.of(env) if is_instance(env) else env
    if not isinstance(env, str) and not callable(env):
        raise InputError(f"env must be an id, an env or a function that makes one, not a {type(env).__name__}")
    if num_envs is None:
        num_envs = (isinstance(env, Template) and env.num_envs) or 1
    options = {"workers": workers, "compile": compile}
    kwargs: dict[str, Any] = {name: value for name, value in options.items() if value is not None} | env_kwargs
    kwargs |= {} if step_timeout == STEP_TIMEOUT else {"step_timeout": step_timeout}
    batch = _make(env, num_envs, device, seed, workers, step_timeout, compile, _at_most, env_kwargs)
    with suppress(TypeError):  # a user's class may be unhashable
        RECIPES[batch] = partial(make, env, num_envs, batch.device, seed, **kwargs)
    return batch


def _make(
    env: Any,
    num_envs: int,
    device: str | torch.device | None,
    seed: int,
    workers: int | None,
    step_timeout: float | None,
    compile: bool | None,
    at_most: bool,
    env_kwargs: dict[str, Any],
) -> BatchedEnv:
    num_envs, seed = whole_number("num_envs", num_envs, 1), whole_number("seed", seed, 0)
    workers = None if workers is None else whole_number("workers", workers, 0)
    if step_timeout is not None and not (isinstance(step_timeout, Real) and step_timeout > 0):
        raise InputError(f"step_timeout must be a positive number of seconds, or None, not {step_timeout!r}")
    device = resolve_device(device)
    name = label_of(env) if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    source = look_up(env) if isinstance(env, str) else env
    if isinstance(source, Template):
        for key in env_kwargs.keys() - (set() if source.is_batch else {"max_episode_steps"}):
            raise InputError(f"{name} is built already, so it can't take the argument {key!r}; pass its class instead")
        if source.is_batch:  # it has its own size and device
            return source()
    if isinstance(source, gym.envs.registration.EnvSpec) and "batched" in source.kwargs:
        env_kwargs = source.kwargs | _registered_limit(source) | env_kwargs
        batched = env_kwargs.pop("batched")
        source = resolve(batched) if isinstance(batched, str) else batched
    if callable(source) and _makes_batch(source):
        check_kwargs(name, source, env_kwargs, exact=True)

        def build(count: int) -> BatchedEnv:
            return _build_batch(name, source, {"num_envs": count, "device": device, "seed": seed} | env_kwargs)

        require_room_for_envs(build, num_envs, device)
        with executing(_execution(device, num_envs, compile)), naming_the_size(f"{num_envs:,} envs"):
            return build(num_envs)

    from rollhouse.envs.external.batch import OutsideEnv

    if env_kwargs.get("max_episode_steps") is not None:
        whole_number("max_episode_steps", env_kwargs["max_episode_steps"], 1)
    require_memory(num_envs * OUTSIDE_ENV, f"{num_envs:,} envs")
    if isinstance(source, Template):
        builder = from_template(source, env_kwargs)
    else:
        builder = from_factory(name, source, env_kwargs) if callable(source) else from_spec(source, env_kwargs)
    return OutsideEnv(builder, num_envs, device, seed, workers, step_timeout or math.inf, at_most)


def _execution(device: torch.device, num_envs: int, compile: bool | None) -> Execution:
    """Inside a run, an env follows the run's execution settings unless `compile` is given."""
    if compile is None and (current_execution() is not DEFAULT_EXECUTION or num_envs < LARGE_BATCH):
        return current_execution()
    compiler = "inductor" if device.type == "cuda" else current_execution().compiler
    return replace(current_execution(), graphs=compile is not False, compiler=None if compile is False else compiler)


def _build_batch(name: str, factory: Callable[..., Any], kwargs: dict[str, Any]) -> BatchedEnv:
    """Names the usual mistakes in a user's first env, which would otherwise surface deep inside an agent."""
    if inspect.isabstract(factory):
        raise InputError(f"{name} lacks {' and '.join(sorted(factory.__abstractmethods__))}")  # type: ignore[attr-defined]
    try:
        inspect.signature(factory).bind(**kwargs)
    except TypeError as error:
        raise InputError(f"{name} must take num_envs, device and seed, and its own arguments: it {error}") from None
    batch = factory(**kwargs)
    if not isinstance(batch, BatchedEnv):
        raise InputError(f"{name} takes num_envs, so it should make a BatchedEnv, not a {type(batch).__name__}")
    for attribute in ("num_envs", "device", "observation_space", "action_space"):
        if not hasattr(batch, attribute):
            raise InputError(f"{name} must call super().__init__ and set its two spaces, and has no {attribute}")
    is_users = not type(batch).__module__.startswith("rollhouse.")
    if isinstance(batch, NativeEnv) and is_users and batch.device.type != "meta":
        _require_declared_shapes(name, batch)
    return batch


def _require_declared_shapes(name: str, env: NativeEnv) -> None:
    rows = (env.num_envs, len(env.team)) if env.team else (env.num_envs,)
    obs = env.observe(env.initial(torch.arange(env.num_envs, device=env.device), None))
    found = {key: tuple(value.shape) for key, value in as_dict(obs).items()}
    declared = {key: (*rows, *layout(space)[0]) for key, space in leaves(env.observation_space).items()}
    if found != declared:
        raise InputError(f"{name} observes the shapes {found}, and its observation_space means {declared}")


def _makes_batch(factory: Callable[..., Any]) -> bool:
    if isinstance(factory, type):
        return issubclass(factory, BatchedEnv)
    return "num_envs" in parameters(factory)


def _registered_limit(spec: gym.envs.registration.EnvSpec) -> dict[str, int]:
    return {} if spec.max_episode_steps is None else {"max_episode_steps": spec.max_episode_steps}

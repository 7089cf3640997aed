"""Finds what an env's name refers to, importing the package that registers it where we know which."""

import contextlib
import inspect
import io
import pkgutil
import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rollhouse.envs.external.arguments import parameters
from rollhouse.envs.external.atari import FOR_TRAINING
from rollhouse.envs.external.habitat_lab import make_habitat
from rollhouse.envs.external.safety import safety_spec
from rollhouse.errors import InputError, MissingExtraError, unknown_name
from rollhouse.imports import import_user_module, missing_extra, require
from rollhouse.objects import held, is_object

EXTRA_OF_PACKAGE = {
    "ale_py": "atari",
    "gymnasium_robotics": "mujoco",
    "minigrid": "benchmark",
    "mpe2": "mpe",
    "mujoco": "mujoco",
    "nle": "nethack",
    "vmas": "vmas",
}
_PACKAGE_OF_PREFIX = {
    "ALE/": "ale_py",
    "NetHack": "nle",
    "MiniGrid-": "minigrid",
    "BabyAI-": "minigrid",
    **dict.fromkeys(["AdroitHand", "AntMaze", "Fetch", "FrankaKitchen", "Hand", "PointMaze"], "gymnasium_robotics"),
}


def look_up(name: str) -> EnvSpec | Callable[..., Any]:
    """The Gymnasium spec, class or factory that `name` stands for."""
    if is_object(name) and name.partition(":")[2] not in gym.registry:
        return held(name, "env")
    if name.startswith("habitat:"):
        return _habitat_config(name.removeprefix("habitat:"))
    module_name, colon, env_id = name.rpartition(":")
    if env_id.startswith("rollhouse/NetHack"):
        _import("nle")
        _import("rollhouse.envs.external.nethack_tasks")  # which registers them
    if name in gym.registry and not name.startswith("Safety"):
        return gym.registry[name]
    if module_name == "pettingzoo":
        return _parallel_env(env_id)
    if module_name == "vmas":
        return _vmas_scenario(env_id)
    if module_name == "safety_gymnasium" or (not colon and name.startswith("Safety") and _is_not_registered(name)):
        return safety_spec(env_id)
    if not colon:
        for prefix, package in _PACKAGE_OF_PREFIX.items():
            if name.startswith(prefix):
                _import(package)
        if re.fullmatch(r"\w+NoFrameskip-v\d", name):
            _import("ale_py")
        return _spec(name)
    module = _import(module_name)
    if env_id not in gym.registry and callable(getattr(module, env_id, None)):
        return getattr(module, env_id)
    return _spec(env_id, [attribute for attribute, value in vars(module).items() if callable(value)])


def for_scoring(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An env's arguments without those that serve training alone: Atari is scored by whole games, unclipped."""
    if kwargs.keys() & FOR_TRAINING and str(getattr(look_up(name), "entry_point", "")).startswith("ale_py."):
        return {key: value for key, value in kwargs.items() if key not in FOR_TRAINING}
    return kwargs


def missing_package(error: BaseException) -> InputError | None:
    """The advice for an error that a missing package caused, if it is one."""
    if isinstance(error, MissingExtraError):
        return error
    if not isinstance(error, ModuleNotFoundError | gym.error.DependencyNotInstalled):
        return None
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ModuleNotFoundError):
        cause = cause.__cause__ or cause.__context__
    package = (cause.name or "").partition(".")[0] if cause else ""
    if package in EXTRA_OF_PACKAGE:
        return missing_extra(package, EXTRA_OF_PACKAGE[package])
    return MissingExtraError(f"the env needs a package that is not installed: {error}")


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Turns a missing package into the command that installs it."""
    try:
        yield
    except (ModuleNotFoundError, gym.error.DependencyNotInstalled) as error:
        raise missing_package(error) or error from None


def _is_not_registered(name: str) -> bool:
    return name not in gym.registry or "safety_gymnasium" in str(gym.registry[name].entry_point)


def _import(module: str) -> Any:
    package = module.partition(".")[0]
    if package in EXTRA_OF_PACKAGE:
        with importing(), contextlib.redirect_stderr(io.StringIO()):  # some print notices about other envs
            require(package, EXTRA_OF_PACKAGE[package])
    with importing():
        return import_user_module(module)


def _parallel_env(module_name: str) -> Callable[..., Any]:
    parent_name, _, leaf = module_name.rpartition(".")
    if parent_name.partition(".")[0] in EXTRA_OF_PACKAGE:
        parent = _import(parent_name)
        known = [*(entry.name for entry in pkgutil.iter_modules(getattr(parent, "__path__", []))), *vars(parent)]
        if leaf not in known:
            raise unknown_name("PettingZoo module", module_name, [f"{parent_name}.{n}" for n in known if "_v" in n])
        module = vars(parent).get(leaf) or _import(module_name)
    else:
        module = _import(module_name)
    if not callable(getattr(module, "parallel_env", None)):
        raise InputError(f"module {module_name!r} has no parallel_env; turn-based PettingZoo envs are not supported")
    if parameters(module.parallel_env) or not isinstance(getattr(module, "raw_env", None), type):
        return module.parallel_env
    # PettingZoo's own factories hide their parameters, which are those of `raw_env`.
    factory: Any = partial(module.parallel_env)
    factory.__signature__ = inspect.signature(module.raw_env)
    return factory


@cache  # so that one name is one env, to `eval`
def _habitat_config(path: str) -> Callable[..., Any]:
    return partial(make_habitat, path)


def _vmas_scenario(name: str) -> Callable[..., Any]:
    vmas = _import("vmas")
    if name not in (known := [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]):
        raise unknown_name("VMAS scenario", name, known)
    return partial(_import("rollhouse.envs.external.vmas").VMAS, name)


def _spec(env_id: str, other_names: list[str] | None = None) -> EnvSpec:
    if env_id in gym.registry:
        return gym.registry[env_id]
    stem = re.sub(r"-v\d+$", "", env_id)
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == stem]
    if versions:
        latest = max(versions, key=lambda spec: spec.version or 0)
        if stem == env_id:
            return latest
        raise unknown_name("env", env_id, [latest.id])
    known = [*gym.registry, *(other_names or ())]
    if not get_close_matches(env_id, known, n=1, cutoff=0.8):
        known += ["NetHackScore-v0"] if find_spec("nle") else []
        known += ["SafetyPointGoal1-v0"] if find_spec("safety_gymnasium") else []
    by_lower_case = {choice.lower(): choice for choice in known}
    nearest = get_close_matches(env_id.lower(), by_lower_case, n=1)
    if nearest:
        raise InputError(f"unknown env {env_id!r}; did you mean {by_lower_case[nearest[0]]!r}?")
    raise InputError(f"unknown env {env_id!r}; see `rollhouse list`, or name the module that registers it: module:Id")

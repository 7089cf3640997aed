"""From a preset or file, a run to start from, and single settings, to one complete config."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollhouse.agents.registry import DEFAULT_PRESET, PRETRAINED, agent_class, locate, presets, read_settings
from rollhouse.engine import distributed
from rollhouse.errors import InputError, unknown_name
from rollhouse.runs.config import Config, merge_env_kwargs, parse_table
from rollhouse.runs.directory import Run, only_run
from rollhouse.runs.trust import require_trust


def one_run(source: str | os.PathLike[str]) -> Run:
    return only_run(locate(source), source)


def stored_config(run: Run, policy_only: bool = False) -> tuple[str, Config]:
    """The name of a run's agent, and its config."""
    settings = run.policy_settings if policy_only else run.settings
    agent = settings.pop("agent")
    kind = agent_class(agent).Config
    return agent, kind.from_settings({**kind.former_values, **settings})


def configure(
    agent: str, given: Mapping[str, Any], preset: str | None = None, file: str | os.PathLike[str] | None = None
) -> Config:
    """In rising priority: the defaults, the preset or file, the network of the `init` run, and what is `given`.

    Under `torchrun` the first process alone reads the files.
    """
    config_class = _config_class(agent)
    settings = distributed.from_leader(lambda: _base_settings(agent, given, preset, file))
    given = dict(given)
    if init := given.get("init", settings.get("init")):
        given["init"], source = distributed.from_leader(lambda: _init_run(init))
        source = {**config_class.former_values, **source}
        network = {name: source[name] for name in config_class.policy_fields if name in source}
        # A file that names this run itself, as a run's own config does, means what it says of the network.
        settings = network | settings if init == settings.get("init") else settings | network

    env_kwargs = parse_table("env_kwargs", given.get("env_kwargs", {}))
    eval_kwargs = parse_table("eval_env_kwargs", settings.get("eval_env_kwargs", {}))
    if "tasks" in env_kwargs:  # users who train on their own tasks are evaluated on them, unless they say otherwise
        eval_kwargs.pop("split", None)
    env_kwargs = merge_env_kwargs(parse_table("env_kwargs", settings.get("env_kwargs", {})), env_kwargs)
    eval_kwargs = merge_env_kwargs(eval_kwargs, parse_table("eval_env_kwargs", given.get("eval_env_kwargs", {})))
    tables = {"env_kwargs": _anchored(env_kwargs), "eval_env_kwargs": _anchored(eval_kwargs)}
    return config_class.from_settings({**settings, **given, **tables})


def _config_class(agent: str) -> type[Config]:
    if not isinstance(agent, str):
        raise InputError(f"name the agent as text, such as 'ppo' or 'module:Class', not as {agent!r}")
    found = agent_class(agent)
    if inspect.isabstract(found):
        raise InputError(f"{agent} lacks {' and '.join(sorted(found.__abstractmethods__))}")
    if not (isinstance(found.Config, type) and issubclass(found.Config, Config)):
        raise InputError(f"the Config of {agent} is not a subclass of rollhouse.Config")
    return found.Config


def _init_run(init: Any) -> tuple[str, dict[str, Any]]:
    """The run's name, which holds from any directory, and its settings."""
    if not isinstance(init, str | os.PathLike):
        raise InputError(f"init must be a run or pretrained:NAME, not {init!r}")
    run, name = one_run(init), os.fspath(init)
    return name if name.startswith(PRETRAINED) else os.path.abspath(run), run.policy_settings


def _base_settings(
    agent: str, given: Mapping[str, Any], preset: str | None, file: str | os.PathLike[str] | None
) -> dict[str, Any]:
    env = given.get("env")
    if file is not None:
        if preset is not None:
            raise InputError("give a preset or a config file, not both")
        settings = read_settings(path := Path(os.path.expanduser(file)), env)
        if (named := settings.pop("agent", agent)) != agent:
            raise InputError(f"{file} is a config for {named}, not for {agent}")
        require_trust(settings, path, unused=[name for name, value in given.items() if not isinstance(value, dict)])
        return settings
    available = presets(agent)
    if preset is None and not available:
        return {}
    if (preset := preset or DEFAULT_PRESET) not in available:
        raise unknown_name(f"preset of {agent}:", preset, available)
    settings = read_settings(available[preset], env)
    base = settings.pop("extends", None)  # another preset of the same agent
    return settings if base is None else _base_settings(agent, given, base, None) | settings


def _anchored(env_kwargs: dict[str, Any]) -> dict[str, Any]:
    """With the paths of the env's files made absolute, so that the run resumes from any directory."""
    paths = {
        name: path for name in ("tasks", "table", "textures", "assets") if isinstance(path := env_kwargs.get(name), str)
    }
    return env_kwargs | {name: os.path.abspath(path) for name, path in paths.items() if os.path.exists(path)}

"""Presets and config files as layers of settings: what each `extends`, its own, and its tables for the env."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rollhouse.api.registry import DEFAULT_PRESET, preset_file, presets
from rollhouse.engine.config import read_toml
from rollhouse.envs.external.lookup import look_up
from rollhouse.errors import InputError

# A preset's tables are for envs from these, and never for a user's own with a like name.
_KNOWN_PACKAGES = ("rollhouse", "gymnasium", "gymnasium_robotics", "nle", "safety_gymnasium", "ale_py", "minigrid")
# The envs on which an agent's `gpu` preset was seen to learn as well as its `cpu` one.
GPU_PRESET_ENVS = {"ppo": ("rollhouse/Spread-v0",)}
# Any other setting may have been chosen for the small batch: 100,000 steps would not fill one large rollout.
_BATCH_INDEPENDENT = {
    *("env", "seed", "device", "rehearse", "threads", "compile", "inductor", "precision", "deterministic"),
    *("max_minutes", "checkpoint_minutes", "eval_episodes"),
}


class Layer(NamedTuple):
    """One level of settings, which overrides those before it."""

    settings: dict[str, Any]
    table: str = ""  # which `[for."PATTERN"]` table these come from, in words


def default_preset(agent: str, given: Mapping[str, Any]) -> str | None:
    """`gpu` for a run on CUDA, or its rehearsal, that changes no hyperparameter. None means `cpu`."""
    device = str(given.get("device", "auto"))
    on_cuda = given.get("rehearse") or device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())
    unchanged = all(name in _BATCH_INDEPENDENT or (name == "wrap" and not value) for name, value in given.items())
    return "gpu" if on_cuda and unchanged and given.get("env") in GPU_PRESET_ENVS.get(agent, ()) else None


def preset_layers(agent: str, preset: str | None, env: str) -> list[Layer]:
    """The layers of a preset for `env`. None is the default preset, and '' is none at all."""
    if preset == "" or (preset is None and not presets(agent)):
        return []
    preset = preset or DEFAULT_PRESET
    settings = read_toml(preset_file(agent, preset))
    below = preset_layers(agent, settings.pop("extends", ""), env)
    env_id, is_known = _identify(env)
    return [*below, *_layers(settings, f"the {preset} preset", [env_id] * is_known)]


def file_layers(settings: dict[str, Any], path: Path, env: str) -> list[Layer]:
    """A user's patterns match the env as it was written, and its full id."""
    return list(_layers(settings, str(path), [env, _identify(env)[0]]))


def merged(layers: list[Layer]) -> dict[str, Any]:
    """The settings of all `layers`; later ones win."""
    return {name: value for layer in layers for name, value in layer.settings.items()}


def _tables_of(settings: dict[str, Any], source: str) -> dict[str, dict[str, Any]]:
    tables = settings.get("for", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f'in {source}, `for` must hold tables, such as [for."CartPole-v1"]')
    return tables


def _layers(settings: dict[str, Any], source: str, ids: list[str]) -> Iterator[Layer]:
    yield Layer({name: value for name, value in settings.items() if name != "for"})
    for patterns, table in _tables_of(settings, source).items():
        matched = [part for part in map(str.strip, patterns.split("|")) if any(fnmatchcase(own, part) for own in ids)]
        if matched:
            yield Layer(table, f"{source}, for {matched[0]},")


def _identify(env: str) -> tuple[str, bool]:
    """The id without its module and with its version, and whether the env's code is ours or a known simulator's."""
    try:
        found = look_up(env)
    except InputError:  # training will say why
        return env.removeprefix("rollhouse:"), True
    if callable(found):
        return env, env.startswith(("pettingzoo:", "vmas:", "habitat:"))
    maker = found.kwargs.get("batched", found.entry_point)
    module = maker if isinstance(maker, str) else getattr(maker, "__module__", "")
    return found.id, module.replace(":", ".").partition(".")[0] in _KNOWN_PACKAGES

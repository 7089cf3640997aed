"""What the benchmarks of the GPU engine share. On a CPU they are only rehearsed, at a tiny size."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.harness import Options
from rollhouse.envs.corridor import GARDEN, LURE, VAULT
from rollhouse.errors import InputError
from rollhouse.llm_bridges.preferences import Preference, Preferences, fit_reward


def device_settings(options: Options) -> dict[str, Any]:
    """The settings that put a training on the device."""
    if options.device.type == "cpu" and not options.quick:
        raise InputError("this benchmark measures a GPU; with --quick, it is rehearsed on the CPU")
    return {"device": str(options.device), "rehearse": options.device.type == "cpu"}


def shrunk(settings: dict[str, Any], num_envs: int) -> dict[str, Any]:
    """For so many envs, with minibatches and a warm-up in proportion, so that an iteration has the same operations."""
    sizes = ("num_envs", "minibatch_size", "warmup_steps", "replay_size")
    ratio = num_envs / settings["num_envs"]
    return settings | {name: max(2, round(settings[name] * ratio)) for name in sizes if name in settings}


@contextmanager
def no_fallbacks() -> Iterator[None]:
    """A figure must not stand for graphs or kernels that were dropped."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(runs eagerly|without its Triton kernel)", RuntimeWarning)
        yield


@contextmanager
def corridor_reward() -> Iterator[str]:
    """The folder of a reward model for `motif`. A rule stands in for the judge, which would need a download."""
    worth = dict.fromkeys([*VAULT, LURE], 2) | {"": 1} | dict.fromkeys(GARDEN, 0)
    pairs = [Preference(a, b, (1 + (worth[a] > worth[b]) - (worth[a] < worth[b])) / 2) for a in worth for b in worth]
    with tempfile.TemporaryDirectory() as folder:
        fit_reward(Preferences(pairs), updates=100, held_out=0).save(f"{folder}/reward")
        yield f"{folder}/reward"

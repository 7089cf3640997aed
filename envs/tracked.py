"""Reading where an env's objects are, for explaining its violations."""

from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.envs.wrappers.layers import layers
from rollhouse.errors import InputError
from rollhouse.world_models.tracks import COLUMNS


def observes_tracks(env: BatchedEnv) -> bool:
    """Whether the observation is itself `[objects, COLUMNS]`."""
    space = env.observation_space
    return isinstance(space, spaces.Box) and len(space.shape) == 2 and space.shape[0] > 1 and space.shape[1] == COLUMNS


def track_reader(env: BatchedEnv) -> Callable[[Any], Tensor]:
    """A function from the current observation to the current tracks, `[N, objects, COLUMNS]`."""
    if observes_tracks(env):
        return lambda obs: obs.float().clone()
    for layer in layers(env):
        if callable(tracks := getattr(layer, "tracks", None)):
            return lambda _: tracks().float()
    raise InputError(
        f"the env gives no tracks of its objects: it needs a method tracks(), or observations of [objects, {COLUMNS}]. "
        "The native safe navigation tasks and rollhouse/Roundabout-v0 have them"
    )


def object_names(env: BatchedEnv) -> Sequence[str] | None:
    """The names that the env gives its tracked objects, if any."""
    return next((layer.object_names for layer in layers(env) if hasattr(layer, "object_names")), None)


def default_names(count: int) -> list[str]:
    """Names for objects that have none."""
    return ["the agent", *(f"object {index}" for index in range(1, count))]

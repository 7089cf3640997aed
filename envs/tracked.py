"""Reading where an env's objects are, for explaining its violations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.envs.wrappers.layers import layers
from rollhouse.errors import InputError
from rollhouse.world_models.object_entries import EXAMPLE, ObjectEntries
from rollhouse.world_models.tracks import COLUMNS


def observes_tracks(env: BatchedEnv) -> bool:
    """Whether the observation is itself `[objects, COLUMNS]`."""
    space = env.observation_space
    return isinstance(space, spaces.Box) and len(space.shape) == 2 and space.shape[0] > 1 and space.shape[1] == COLUMNS


def track_reader(env: BatchedEnv, objects: Mapping[str, Any] | None = None) -> Callable[[Any], Tensor]:
    """A function from the current observation to the current tracks, `[N, objects, COLUMNS]`."""
    if objects:
        return ObjectEntries(objects, env.observation_space, env.device)
    if observes_tracks(env):
        return lambda obs: obs.float().clone()
    for layer in layers(env):
        if callable(tracks := getattr(layer, "tracks", None)):
            return lambda _: tracks().float()
    raise InputError(f"say which entries of the observation are which object's, the agent first: --objects '{EXAMPLE}'")


def object_names(env: BatchedEnv, objects: Mapping[str, Any] | None = None) -> Sequence[str] | None:
    """The names of the user's `objects`, or those that the env gives its own, if any."""
    if objects:
        return [*objects]
    return next((layer.object_names for layer in layers(env) if hasattr(layer, "object_names")), None)


def default_names(count: int) -> list[str]:
    """Names for objects that have none."""
    return ["the agent", *(f"object {index}" for index in range(1, count))]

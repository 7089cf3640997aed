"""The bases of wrappers that draw random numbers, and of those that transform part of the observation."""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.env import BatchedEnv, Step, Wrapper
from rollhouse.engine.spaces import ROOT, Space, as_dict, camera, from_dict, is_image, leaves
from rollhouse.engine.tensors import Obs, Tensors, on_host
from rollhouse.envs.wrappers.layers import layers
from rollhouse.errors import InputError, unknown_name
from rollhouse.nn.corruptions import to_frames, to_unit

Folder = str | os.PathLike[str]

Rows = Tensor | slice


class Keyed(Wrapper):
    """Keeps a random key `[N]` for each env, which the episode's seed sets and each step advances."""

    def __init__(self, env: BatchedEnv) -> None:
        super().__init__(env)
        self._depth = sum(isinstance(layer, Keyed) for layer in layers(env))  # so that no two draw alike
        self._name = f"keyed{self._depth}"
        self._keys = torch.arange(env.num_envs, device=env.device)

    @property
    def keys(self) -> Tensor:
        return random.fold(self._keys, -3 - self._depth)

    def show(self, step: Step, moved: Tensor | None) -> Step:
        """`transform`, for subclasses that can use knowing that only the rows of `moved` have changed."""
        return self.transform(step)

    def reset(
        self, *, seed: int | Tensor | None = None, mask: Tensor | None = None, task: Tensor | None = None
    ) -> Step:
        step = self.env.reset(seed=seed, mask=mask, task=task)
        if seed is not None:
            seeds = (seed if isinstance(seed, Tensor) else seed + torch.arange(self.num_envs)).to(self.device)
            self._keys.copy_(torch.where((seeds >= 0) & (True if mask is None else mask), seeds, self._keys))
        return self.show(step, mask)

    def step(self, actions: Tensor, active: Tensor | None = None) -> Step:
        step, advanced = self.env.step(actions, active), random.fold(self._keys, 0)
        self._keys.copy_(advanced if active is None else torch.where(active, advanced, self._keys))
        return self.show(step, active)

    def state_dict(self) -> Tensors:
        return super().state_dict() | {self._name: self._keys.clone()}

    def load_state_dict(self, state: Tensors) -> Step | None:
        self._keys.copy_(state[self._name])
        restarted = self.env.load_state_dict({name: value for name, value in state.items() if name != self._name})
        return None if restarted is None else self.show(restarted, None)


class Filter(Keyed):
    """A transform of each row's observation and key alone. On the CPU it skips unchanged rows.

    `wrap` passes a subclass's arguments by their annotations: `NAME:FIRST,TERM=VALUE`.
    """

    def __init__(self, env: BatchedEnv) -> None:
        super().__init__(env)
        self.dropped: Sequence[str] = ()
        self._shown: Tensors = {}

    @abstractmethod
    def changes(self, obs: Tensors, keys: Tensor) -> Tensors:
        """The entries to replace or add, for any number of rows. Images that come as floats leave as floats."""

    def applied(self, obs: Tensors, changes: Tensors) -> Tensors:
        parts = obs | changes
        return {name: parts[name] for name in sorted(parts) if name not in self.dropped}

    def changes_in(self, obs: Tensors, rows: Rows, step: Step, final: bool) -> Tensors:
        return self.changes({name: part[rows] for name, part in obs.items()}, self.keys[rows])

    @torch.no_grad()
    def show(self, step: Step, moved: Tensor | None) -> Step:
        def merged(obs: Obs, wanted: Tensor | None, others: Tensors, final: bool) -> Tensors:
            if wanted is None or not on_host(wanted) or not others:
                return self.changes_in(as_dict(obs), slice(None), step, final)
            if not len(rows := wanted.nonzero()[:, 0]):
                return others
            fresh = self.changes_in(as_dict(obs), rows, step, final)
            return {name: others[name].index_copy(0, rows, part) for name, part in fresh.items()}

        changes, final_obs = merged(step.obs, moved, self._shown, False), step.final_obs
        if on_host(step.reward):
            self._shown = changes
        if final_obs is not None:
            final_obs = from_dict(self.applied(as_dict(final_obs), merged(final_obs, step.done, changes, True)))
        return replace(step, obs=from_dict(self.applied(as_dict(step.obs), changes)), final_obs=final_obs)

    def load_state_dict(self, state: Tensors) -> Step | None:
        self._shown = {}
        return super().load_state_dict(state)

    def set_spaces(self, changed: Mapping[str, Space]) -> None:
        """Declare the entries that are new, or that have another space."""
        if self.observation_space is self.env.observation_space and ROOT in changed:
            self.observation_space = changed[ROOT]
        else:
            parts = leaves(self.env.observation_space) | dict(changed)
            self.observation_space = _nested({key: part for key, part in parts.items() if key not in self.dropped})
        if self.team:
            self.team = replace(self.team, observation_spaces=(self.observation_space,) * len(self.team))


class ImageFilter(Filter):
    """Changes each of the images under `image_keys` alone."""

    image_keys: Sequence[str]

    @abstractmethod
    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        """Transform float images `[B, C, H, W]`, from 0 to 1, with a random key `[B]` each."""

    def change_frames(self, frames: Tensor, keys: Tensor) -> Tensor:
        """`change` on uint8 `[B, H, W, C]`, for which a subclass may know a quicker way."""
        return to_frames(self.change(to_unit(frames), keys))

    def changes(self, obs: Tensors, keys: Tensor) -> Tensors:
        changed = {}
        for index, name in enumerate(self.image_keys):
            frames, own = obs[name].flatten(0, -4), random.fold(keys, index)
            own = random.bits(own, obs[name].shape[1]).flatten() if self.team else own
            if frames.dtype == torch.uint8:
                frames = self.change_frames(frames, own)
            else:  # an attack is taking its gradient
                frames = to_frames(self.change(to_unit(frames), own), whole=False)
            changed[name] = frames.unflatten(0, obs[name].shape[:-3])
        return changed


def image_space(height: int, width: int, channels: int) -> Space:
    """The Box of uint8 images of this shape."""
    return spaces.Box(0, 255, (height, width, channels), np.uint8)


def chosen_keys(env: BatchedEnv, key: str, user: str, numbers: bool = False) -> list[str]:
    """The named observation; or else all the images; or else, if `numbers` will do, all the Boxes of floats."""
    parts = leaves(env.observation_space)
    images = [name for name, leaf in parts.items() if is_image(leaf)]
    floats = [name for name, leaf in parts.items() if isinstance(leaf, spaces.Box) and np.dtype(leaf.dtype).kind == "f"]
    if key and key not in parts:
        raise unknown_name("observation key", key, [name for name in parts if name != ROOT])
    usable = images + floats * numbers
    if not usable or (key and key not in usable):
        wanted = "a uint8 image [height, width, channels] (see --wrap pixels)" + " or a Box of floats" * numbers
        raise InputError(f"{user} needs {wanted}, and {f'{key!r} is not one' if key else 'the observation has none'}")
    return [key] if key else images or floats


def _nested(parts: Mapping[str, Space]) -> Space:
    groups: dict[str, dict[str, Space]] = {}
    for key, part in parts.items():
        first, _, rest = key.partition("/")
        groups.setdefault(first, {})[rest] = part
    return spaces.Dict({name: group[""] if "" in group else _nested(group) for name, group in groups.items()})


def camera_of(env: BatchedEnv, key: str, channels: int) -> str:
    """The key that a model was fitted on or, in an env that lacks it, that env's only image."""
    key, shape = camera(env.observation_space, key if key in leaves(env.observation_space) else "")
    if shape[2] != channels:
        raise InputError(f"the model was fitted on images of {channels} channels, and the env's have {shape[2]}")
    return key

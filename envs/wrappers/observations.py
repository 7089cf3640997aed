"""The `blank` wrapper, which zeroes part of the observation."""

from dataclasses import replace

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.env import BatchedEnv, Step, Wrapper
from rollhouse.engine.pictures import picture
from rollhouse.engine.spaces import ROOT, Space, as_dict, from_dict, layout, leaves
from rollhouse.engine.tensors import Obs
from rollhouse.errors import InputError, unknown_name


class Blank(Wrapper):
    """Zero every image, or only the observation under KEY (blank:KEY)."""

    def __init__(self, env: BatchedEnv, key: str | None = None) -> None:
        super().__init__(env)
        parts = leaves(env.observation_space)
        if key is None:
            keys = [name for name, leaf in parts.items() if picture(leaf)]
        else:
            keys = [name for name in parts if name == key or name.startswith(f"{key}/")]
        named = [name for name in parts if name != ROOT]
        if not keys and key is not None:
            raise unknown_name("observation key", key, named)
        if not keys:
            advice = f"; name a key, as in blank:{named[0]}" if named else ""
            raise InputError(f"the observation has no image to blank{advice}")
        rows = (env.num_envs, len(env.team)) if env.team else (env.num_envs,)
        values = {name: _nearest_to_zero(parts[name]).to(env.device) for name in keys}
        self._blanks = {name: value.expand((*rows, *value.shape)).contiguous() for name, value in values.items()}

    def transform(self, step: Step) -> Step:
        final_obs = None if step.final_obs is None else self._blanked(step.final_obs)
        return replace(step, obs=self._blanked(step.obs), final_obs=final_obs)

    def _blanked(self, obs: Obs) -> Obs:
        return from_dict(as_dict(obs) | self._blanks)


def _nearest_to_zero(leaf: Space) -> Tensor:
    """Zeros, moved inside the space where it leaves them out."""
    shape, dtype = layout(leaf)
    value = np.zeros(shape, dtype)
    if isinstance(leaf, spaces.Box):
        value = value.clip(leaf.low, leaf.high)
    elif isinstance(leaf, spaces.Discrete):
        value = value.clip(leaf.start, leaf.start + leaf.n - 1)
    elif isinstance(leaf, spaces.MultiDiscrete):
        value = value.clip(leaf.start, leaf.start + leaf.nvec - 1)
    return torch.from_numpy(np.array(value, dtype))

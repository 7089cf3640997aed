"""Wrappers that show a vector in place of a text, so that any agent can follow instructions."""

from abc import abstractmethod
from dataclasses import replace

import torch
from gymnasium import spaces

from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.tensors import Obs, Tensors
from rollhouse.envs.wrappers.filters import Keyed
from rollhouse.errors import InputError


class Embedding(Keyed):
    """Replaces entries of a Dict observation."""

    def __init__(self, env: BatchedEnv, dropped: list[str], added: dict[str, spaces.Box]) -> None:
        super().__init__(env)
        self.capturable, self._dropped = False, dropped
        kept = {key: part for key, part in dict_entries(env).items() if key not in dropped}
        for key in kept.keys() & added.keys():
            raise InputError(f"the env already has an observation {key!r}")
        self.observation_space = spaces.Dict(kept | added)

    @abstractmethod
    def embed(self, obs: Tensors) -> Tensors:
        """The added entries, `[N, size]` each."""

    def transform(self, step: Step) -> Step:
        final_obs = None if step.final_obs is None else self._view(step.final_obs)
        return replace(step, obs=self._view(step.obs), final_obs=final_obs)

    @torch.no_grad()
    def _view(self, obs: Obs) -> Obs:
        assert isinstance(obs, dict)
        kept = {key: part for key, part in obs.items() if key not in self._dropped}
        return dict(sorted((kept | self.embed(obs)).items()))


def dict_entries(env: BatchedEnv) -> dict[str, spaces.Space[object]]:
    """The entries of a single-agent env's Dict observation space."""
    if env.team or not isinstance(env.observation_space, spaces.Dict):
        raise InputError("this wrapper needs an env of one agent, whose observation is a Dict")
    return dict(env.observation_space.items())

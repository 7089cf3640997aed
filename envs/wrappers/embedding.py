"""Wrappers that show a vector in place of a text, so that any agent can follow instructions."""

import os
from abc import abstractmethod
from dataclasses import replace

import numpy as np
import torch
from gymnasium import spaces

from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.tensors import Obs, Tensors
from rollhouse.envs.wrappers.filters import Keyed
from rollhouse.envs.wrappers.terms import within
from rollhouse.errors import InputError
from rollhouse.llm_bridges.goals import GoalAdapter, corrupted
from rollhouse.llm_bridges.table import decode_rows
from rollhouse.nn.recat import TreeEncoder
from rollhouse.nn.words import ReadOnce

GOAL = "goal"


class _Embedding(Keyed):
    """Replaces entries of a Dict observation."""

    def __init__(self, env: BatchedEnv, dropped: list[str], added: dict[str, spaces.Box]) -> None:
        super().__init__(env)
        self.capturable, self._dropped = False, dropped
        kept = {key: part for key, part in _entries(env).items() if key not in dropped}
        for key in kept.keys() & added.keys():
            raise InputError(f"the env already has an observation {key!r}")
        self.observation_space = spaces.Dict(kept | added)

    @abstractmethod
    def embed(self, obs: Tensors) -> Tensors: ...

    def transform(self, step: Step) -> Step:
        final_obs = None if step.final_obs is None else self._view(step.final_obs)
        return replace(step, obs=self._view(step.obs), final_obs=final_obs)

    @torch.no_grad()
    def _view(self, obs: Obs) -> Obs:
        assert isinstance(obs, dict)
        kept = {key: part for key, part in obs.items() if key not in self._dropped}
        return dict(sorted((kept | self.embed(obs)).items()))


class TreeText(_Embedding):
    """Show each text as the vector that the ReCAT encoder in DIR makes of it (recat:DIR)."""

    def __init__(self, env: BatchedEnv, encoder: TreeEncoder | str | os.PathLike[str]) -> None:
        self.encoder = (encoder if isinstance(encoder, TreeEncoder) else TreeEncoder.load(encoder)).to(env.device)
        if not (texts := [key for key, part in _entries(env).items() if isinstance(part, spaces.Text)]):
            raise InputError("the recat wrapper needs a text in the observation")
        super().__init__(env, texts, dict.fromkeys(texts, spaces.Box(-np.inf, np.inf, (self.encoder.output_size,))))
        self._known = ReadOnce()

    def embed(self, obs: Tensors) -> Tensors:
        return {
            key: self._known(lambda ids: self.encoder(ids).pooled, self.encoder.hasher(obs[key]))
            for key in self._dropped
        }


class GoalVector(_Embedding):
    """Show the goal, told or pictured, as the C3 adapter in DIR reads it (c3:DIR[,noise=0.015,collapse=1]).

    It reads the picture where the env shows one, and otherwise the text. The policy sees neither, and `goal` instead.
    """

    def __init__(
        self,
        env: BatchedEnv,
        adapter: GoalAdapter | str | os.PathLike[str],
        noise: float | None = None,
        collapse: bool = True,
    ) -> None:
        self.adapter = own = (adapter if isinstance(adapter, GoalAdapter) else GoalAdapter.load(adapter)).to(env.device)
        self.noise, self.collapse = within("c3's noise", own.noise if noise is None else noise, 0, 1e6), collapse
        if not (given := [key for key in (own.text_key, own.picture_key) if key in _entries(env)]):
            raise InputError(f"the c3 wrapper needs {own.text_key!r} or {own.picture_key!r} in the observation")
        super().__init__(env, given, {GOAL: spaces.Box(-1, 1, (own.size,))})

    @staticmethod
    def for_evaluation(spec: str) -> str:
        return f"{spec},noise=0"

    def embed(self, obs: Tensors) -> Tensors:
        adapter = self.adapter
        if adapter.picture_key in obs:
            goal = adapter.from_pictures(obs[adapter.picture_key], self.collapse)
        else:
            goal = adapter.from_text(decode_rows(obs[adapter.text_key]), self.collapse)
        return {GOAL: corrupted(goal, self.noise, self.keys).clamp(-1, 1)}


def _entries(env: BatchedEnv) -> dict[str, spaces.Space[object]]:
    if env.team or not isinstance(env.observation_space, spaces.Dict):
        raise InputError("this wrapper needs an env of one agent, whose observation is a Dict")
    return dict(env.observation_space.items())

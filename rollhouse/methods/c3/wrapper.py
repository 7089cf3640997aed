"""The `c3` wrapper."""

import os

from gymnasium import spaces

from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.wrappers.embedding import Embedding, dict_entries
from rollhouse.envs.wrappers.terms import within
from rollhouse.errors import InputError
from rollhouse.llm_bridges.goals import GoalAdapter, corrupted
from rollhouse.llm_bridges.table import decode_rows

GOAL = "goal"


class GoalVector(Embedding):
    """Embed the goal's text or picture by the C3 adapter in DIR (c3:DIR[,noise=0.015,collapse=1]).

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
        if not (given := [key for key in (own.text_key, own.picture_key) if key in dict_entries(env)]):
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

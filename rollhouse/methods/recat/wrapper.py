"""The `recat` wrapper."""

import os

import numpy as np
from gymnasium import spaces

from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.wrappers.embedding import Embedding, dict_entries
from rollhouse.errors import InputError
from rollhouse.methods.recat.encoder import TreeEncoder
from rollhouse.nn.words import ReadOnce


class TreeText(Embedding):
    """Show each text as the vector that the ReCAT encoder in DIR makes of it (recat:DIR)."""

    def __init__(self, env: BatchedEnv, encoder: TreeEncoder | str | os.PathLike[str]) -> None:
        self.encoder = (encoder if isinstance(encoder, TreeEncoder) else TreeEncoder.load(encoder)).to(env.device)
        if not (texts := [key for key, part in dict_entries(env).items() if isinstance(part, spaces.Text)]):
            raise InputError("the recat wrapper needs a text in the observation")
        super().__init__(env, texts, dict.fromkeys(texts, spaces.Box(-np.inf, np.inf, (self.encoder.output_size,))))
        self._known = ReadOnce()

    def embed(self, obs: Tensors) -> Tensors:
        return {
            key: self._known(lambda ids: self.encoder(ids).pooled, self.encoder.hasher(obs[key]))
            for key in self._dropped
        }

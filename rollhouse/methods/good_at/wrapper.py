"""The `good-at` wrapper."""

import os

from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.team import LINKS
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.wrappers.filters import Filter, Folder
from rollhouse.envs.wrappers.terms import within
from rollhouse.methods.good_at.network import GoodAT


class GoodATWrapper(Filter):
    """Drop the links that the GOOD-AT detectors in DIR flag (good-at:DIR[,threshold=T])."""

    def __init__(self, env: BatchedEnv, folder: Folder, threshold: float | None = None) -> None:
        super().__init__(env)
        self.model = GoodAT.load(folder).to(env.device)
        self.model.spec.require_fit(EnvSpec.of(env), f"the detectors of {os.fspath(folder)} don't fit the env")
        if threshold is not None:
            self.model.threshold.fill_(within("good-at's threshold", threshold, 0, 1))

    def changes(self, obs: Tensors, keys: Tensor) -> Tensors:
        return {LINKS: self.model.cleaned(obs)}

"""The base of fitters that learn from episodes' first observations: their instructions and goal pictures."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollhouse.data.dataset import read_dataset_for
from rollhouse.engine import random
from rollhouse.engine.config import setting
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spaces import as_dict
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.methods.common.supervised import ModelHolder, SupervisedConfig, SupervisedFitter, hold_out_every
from rollhouse.nn.optim import annealed
from rollhouse.runs.progress import counted

HELD_OUT_EVERY, MAX_HELD_OUT = 10, 500


@dataclass(kw_only=True)
class FirstObservationsConfig(SupervisedConfig):
    """Where the first observations come from, and how many."""

    dataset: str = setting("", "A Minari dataset whose first observations to learn from, in place of the env's.")
    episodes: int = setting(4000, "First observations to collect. A tenth are held out.", low=20)
    anneal_steps: int = setting(0, "Steps over which the learning rate decays to 1/50; 0 keeps it.", low=0)


class FirstObservationsFitter(SupervisedFitter):
    """Minimises a subclass's `loss` on the entries `keys` of first observations."""

    def __init__(self, config: Any, policy: ModelHolder, env: BatchedEnv, keys: Sequence[str]) -> None:
        super().__init__(config, policy, env)
        self.optimizer = self.build_optimizer(policy.model)
        found = self.examples(_from_dataset(config, env, keys) if config.dataset else _from_env(config, env, keys))
        self.train_set, self.held_out = hold_out_every(found, HELD_OUT_EVERY, 0, MAX_HELD_OUT)

    def examples(self, observations: Tensors) -> Tensors:
        """Preprocess the `[episodes, ...]` observations into the dataset."""
        return observations

    @abstractmethod
    def loss(self, batch: Tensors, key: Tensor) -> tuple[Tensor, Tensors]:
        """The scalar loss, and the metrics to log."""

    def learn(self, key: Tensor, steps: int) -> Tensors:
        config = self.config
        loss, logged = self.loss(self.sample_batch(random.fold(key, 0)), random.fold(key, 1))
        began = steps - steps % (config.num_envs * config.rollout_steps)
        self.optimizer.minimize(loss, config.learning_rate * annealed(began, config.anneal_steps))
        return logged


def _from_env(config: FirstObservationsConfig, env: BatchedEnv, keys: Sequence[str]) -> Tensors:
    first, batches = random.derive_seed(config.seed, "starts") % 2**30, []
    for start in counted(range(0, config.episodes, env.num_envs), "resets"):
        obs = as_dict(env.reset(seed=first + start).obs)
        batches.append({key: obs[key].clone() for key in keys})
    return {key: torch.cat([batch[key] for batch in batches])[: config.episodes] for key in keys}


def _from_dataset(config: FirstObservationsConfig, env: BatchedEnv, keys: Sequence[str]) -> Tensors:
    dataset = read_dataset_for(config.dataset, env)
    if len(dataset) < 3:
        raise InputError(f"{config.dataset} has {len(dataset)} episodes, and at least 3 are needed")
    pairs = zip(range(config.episodes), dataset.episodes(), strict=False)
    starts = [{key: episode.obs[key][0].copy() for key in keys} for _, episode in pairs]
    return {key: torch.tensor(np.stack([start[key] for start in starts]), device=env.device) for key in keys}

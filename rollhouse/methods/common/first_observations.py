"""What the fitters share that learn from how episodes begin: from their instructions and goal pictures."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.config import setting
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spaces import as_dict
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.methods.common.supervised import ModelHolder, SupervisedConfig, SupervisedFitter
from rollhouse.nn.optim import annealed

HELD_OUT_EVERY, MOST_HELD_OUT = 10, 500


@dataclass(kw_only=True)
class FirstObservationsConfig(SupervisedConfig):
    dataset: str = setting("", "A Minari dataset whose first observations to learn from, in place of the env's.")
    episodes: int = setting(4000, "How many episodes' beginnings to gather. A tenth only score the model.", low=20)
    anneal_steps: int = setting(0, "Steps over which the step size falls to a fiftieth; 0 keeps it.", low=0)


class FirstObservationsFitter(SupervisedFitter):
    supports_data_parallel = True

    def __init__(self, config: Any, policy: ModelHolder, env: BatchedEnv, keys: Sequence[str]) -> None:
        super().__init__(config, policy, env)
        self.optimizer = self.build_optimizer(policy.model)
        found = self.examples(_recorded(config, env, keys) if config.dataset else _drawn(config, env, keys))
        held = torch.arange(len(found[keys[0]]), device=env.device) % HELD_OUT_EVERY == 0
        held &= held.cumsum(0) <= MOST_HELD_OUT
        self.training = {key: values[~held] for key, values in found.items()}
        self.held_out = {key: values[held] for key, values in found.items()}

    def examples(self, observations: Tensors) -> Tensors:
        """What to keep under each key, and anything more."""
        return observations

    @abstractmethod
    def loss(self, batch: Tensors, key: Tensor) -> tuple[Tensor, Tensors]:
        """Also what to log."""

    def learn(self, key: Tensor, steps: int) -> Tensors:
        config = self.config
        loss, logged = self.loss(self.draw(random.fold(key, 0)), random.fold(key, 1))
        began = steps - steps % (config.num_envs * config.rollout_steps)
        self.optimizer.minimize(loss, config.learning_rate * annealed(began, config.anneal_steps))
        return logged


def _drawn(config: FirstObservationsConfig, env: BatchedEnv, keys: Sequence[str]) -> Tensors:
    first, batches = random.derive_seed(config.seed, "starts") % 2**30, []
    for start in range(0, config.episodes, env.num_envs):
        obs = as_dict(env.reset(seed=first + start).obs)
        batches.append({key: obs[key].clone() for key in keys})
    return {key: torch.cat([batch[key] for batch in batches])[: config.episodes] for key in keys}


def _recorded(config: FirstObservationsConfig, env: BatchedEnv, keys: Sequence[str]) -> Tensors:
    from rollhouse.data.dataset import read_dataset_for

    dataset = read_dataset_for(config.dataset, env)
    if len(dataset) < 3:
        raise InputError(f"{config.dataset} has {len(dataset)} episodes, and at least 3 are needed")
    pairs = zip(range(config.episodes), dataset.episodes(), strict=False)
    starts = [{key: episode.obs[key][0].copy() for key in keys} for _, episode in pairs]
    return {key: torch.tensor(np.stack([start[key] for start in starts]), device=env.device) for key in keys}

"""What the fitters share that learn from how episodes begin: from their instructions and goal pictures."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollhouse.engine import distributed, random
from rollhouse.engine.agent import Agent, Decision, Policy, Rollout
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.spaces import as_dict
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.nn.optim import FlatAdam, annealed
from rollhouse.runs.config import Config, setting

HELD_OUT_EVERY, MOST_HELD_OUT = 10, 500


@dataclass(kw_only=True)
class StartsConfig(Config):
    run: str = setting("", "A run, or pretrained:NAME, whose env to take.")
    dataset: str = setting("", "A Minari dataset whose first observations to learn from, in place of the env's.")
    steps: int = setting(100_000, "Examples drawn in all.", low=1)
    episodes: int = setting(4000, "How many episodes' beginnings to gather. A tenth only score the model.", low=20)
    minibatch_size: int = setting(128, "Examples in a gradient step.", low=2)
    learning_rate: float = setting(1e-3, "The optimiser's step size.", low=0)
    anneal_steps: int = setting(0, "Steps over which the step size falls to a fiftieth; 0 keeps it.", low=0)
    eval_episodes: int = setting(0, "There is no policy to evaluate.", 0, 0)


class Holder(Policy):
    """Keeps a model in a run's checkpoints."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        raise InputError("this run holds a wrapper's model and no policy; apply it with --wrap")


class StartsFitter(Agent):
    """The examples are gathered again on resuming, so checkpoints need no copy."""

    needs_rollouts = False
    supports_data_parallel = True

    def __init__(self, config: Any, policy: Holder, env: BatchedEnv, keys: Sequence[str]) -> None:
        super().__init__(config, policy, env)
        if config.ema:
            raise InputError("this model deploys its raw weights, so it takes no --ema")
        self.optimizer = FlatAdam(policy.model, max_grad_norm=1.0, eps=1e-8)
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

    @abstractmethod
    def review(self) -> dict[str, float]:
        """After a stretch of gradient steps, without gradients. Returns what to log."""

    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        config, count = self.config, len(next(iter(self.training.values())))
        key = torch.tensor(random.derive_seed(config.seed, "starts", steps, distributed.rank()), device=self.env.device)
        size = max(2, config.minibatch_size // distributed.world_size())
        for own in random.bits(key, max(1, config.num_envs * config.rollout_steps // config.minibatch_size)):
            rows = random.integers(random.fold(own, 0), size, count)
            loss, logged = self.loss(
                {name: values[rows] for name, values in self.training.items()}, random.fold(own, 1)
            )
            self.optimizer.minimize(loss, config.learning_rate * annealed(steps, config.anneal_steps))
        with torch.no_grad():
            return {**logged, **self.review()}


def _drawn(config: StartsConfig, env: BatchedEnv, keys: Sequence[str]) -> Tensors:
    first, batches = random.derive_seed(config.seed, "starts") % 2**30, []
    for start in range(0, config.episodes, env.num_envs):
        obs = as_dict(env.reset(seed=first + start).obs)
        batches.append({key: obs[key].clone() for key in keys})
    return {key: torch.cat([batch[key] for batch in batches])[: config.episodes] for key in keys}


def _recorded(config: StartsConfig, env: BatchedEnv, keys: Sequence[str]) -> Tensors:
    from rollhouse.data.dataset import read_dataset

    dataset = read_dataset(config.dataset)
    recorded = EnvSpec(dataset.observation_space, dataset.action_space)
    EnvSpec.of(env).require_fit(recorded, f"{config.dataset} doesn't fit the env")
    if len(dataset) < 3:
        raise InputError(f"{config.dataset} has {len(dataset)} episodes, and at least 3 are needed")
    pairs = zip(range(config.episodes), dataset.episodes(), strict=False)
    starts = [{key: episode.obs[key][0].copy() for key in keys} for _, episode in pairs]
    return {key: torch.tensor(np.stack([start[key] for start in starts]), device=env.device) for key in keys}

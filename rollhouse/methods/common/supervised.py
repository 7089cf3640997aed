"""What the fitters share that gather a fixed set of examples first, and then draw minibatches from it."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from rollhouse.engine import distributed, random
from rollhouse.engine.agent import Agent, Decision, Policy, Rollout
from rollhouse.engine.config import Config, setting, without
from rollhouse.engine.env import Step
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.methods.common.settings import EMA, EVALUATION
from rollhouse.nn.optim import FlatAdam, annealed
from rollhouse.nn.soap import OPTIMIZERS, ConvolutionSoap


@dataclass(kw_only=True)
@without(*EVALUATION, *EMA)
class SupervisedConfig(Config):
    run: str = setting("", "A run, or pretrained:NAME, whose env to take.")
    steps: int = setting(100_000, "Examples drawn in all.", low=1)
    num_envs: int = setting(16, "Envs stepped together to gather the examples.", low=1)
    rollout_steps: int = setting(128, "This times num-envs is the examples drawn between held-out scores.", low=1)
    minibatch_size: int = setting(128, "Examples in a gradient step.", low=2)
    optimizer: Literal["adam", "soap"] = setting("adam", "soap takes fewer steps than adam, and dearer ones.")
    learning_rate: float = setting(1e-3, "The optimiser's step size.", low=0)
    eval_episodes = 0  # there is no policy to evaluate


class ModelHolder(Policy):
    """Keeps a model in a run's checkpoints."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        raise InputError("this run holds a wrapper's model and no policy; apply it with --wrap")


class SupervisedFitter(Agent):
    """The examples are gathered again on resuming, so checkpoints need no copy."""

    needs_rollouts = False
    transient = ("training", "held_out")  # gathered again on resuming
    training: Tensors
    held_out: Tensors

    def build_optimizer(self, module: nn.Module, convolutions: bool = False) -> FlatAdam:
        kind = (
            ConvolutionSoap if convolutions and self.config.optimizer == "soap" else OPTIMIZERS[self.config.optimizer]
        )
        return kind(module, max_grad_norm=1.0, eps=1e-8)

    @abstractmethod
    def learn(self, key: Tensor, steps: int) -> Tensors:
        """One gradient step, after `steps` examples. Returns what to log."""

    @abstractmethod
    def review(self) -> dict[str, float]:
        """After a stretch of gradient steps, without gradients. Returns what to log."""

    def draw(self, key: Tensor, examples: Tensors | None = None) -> Tensors:
        examples = examples or self.training
        size = max(2, self.config.minibatch_size // distributed.world_size())
        rows = random.integers(key, size, len(next(iter(examples.values()))))
        return {name: values[rows] for name, values in examples.items()}

    def stage(self, steps: int, first_share: float) -> tuple[bool, float]:
        """Whether `steps` lies in the first of two stages, and the step size, which falls through each."""
        boundary = round(first_share * self.config.steps)
        done, length = (steps, boundary) if steps < boundary else (steps - boundary, self.config.steps - boundary)
        return steps < boundary, self.config.learning_rate * annealed(done, length)

    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        config, stride = self.config, self.config.num_envs * self.config.rollout_steps
        key = torch.tensor(random.derive_seed(config.seed, "starts", steps, distributed.rank()), device=self.env.device)
        keys, logged = random.bits(key, max(1, stride // config.minibatch_size)), {}
        for index, own in enumerate(keys):
            logged = self.learn(own, steps + index * stride // len(keys))
        with torch.no_grad():
            return {**logged, **self.review()}


def split_off(examples: Tensors, most: int) -> tuple[Tensors, Tensors]:
    """Those to learn from; and the last tenth, or `most` spread through it, to score by."""
    count = len(next(iter(examples.values())))
    first = count - max(1, count // 10)
    spread = slice(first, count, -(-(count - first) // most))
    return {name: part[:first] for name, part in examples.items()}, {
        name: part[spread] for name, part in examples.items()
    }

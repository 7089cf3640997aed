"""What `ppo` and `bc` share, so that either continues the other's policy: the optimiser's settings, and freezing."""

from dataclasses import dataclass
from typing import Literal

from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.agents.policies.settings import NetworkConfig
from rollhouse.engine.agent import Agent
from rollhouse.engine.capture import Function
from rollhouse.engine.config import setting
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.joined_actions import MixedParts
from rollhouse.engine.spaces import ACTION_SPACES
from rollhouse.engine.spec import EnvSpec
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import Registry
from rollhouse.nn.normalizer import Normalizer
from rollhouse.nn.optim import FlatAdam
from rollhouse.nn.soap import OPTIMIZERS

# Gradient penalties, by the setting that weighs each.
PENALTIES = Registry({"anchor": "rollhouse.methods.merging.anchor:anchor_pull"})


@dataclass(kw_only=True)
class ActorCriticConfig(NetworkConfig):
    """A network, and how to optimise it."""

    optimizer: Literal["adam", "soap"] = setting("adam", "soap needs fewer steps than adam, but each costs more.")
    learning_rate: float = setting(5e-4, "The learning rate.", low=0)
    anneal_steps: int = setting(0, "Env steps over which the learning rate decays to 2%; 0 keeps it.", low=0)
    minibatch_size: int = setting(256, "Env steps in a gradient step; in whole sequences if recurrent.", low=1)
    max_grad_norm: float = setting(0.5, "Clip the gradient to this norm; 0 for no limit.", low=0)
    weight_decay: float = setting(0.0, "Decoupled weight decay.", low=0)
    freeze: tuple[str, ...] = setting((), "Don't train the weights whose names begin so, such as trunk.0.")
    anchor: float = setting(0.0, "EWC: the weight of a Fisher penalty towards init. Freezes the normalisers.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.anchor and not self.init:
            raise InputError("anchor holds the weights near those of --init, so it needs one")


class ActorCriticAgent(Agent):
    """The base of the agents that train any `ActorCritic`."""

    policy: ActorCritic
    action_spaces = (*ACTION_SPACES, MixedParts)
    supports_teams = True
    supports_data_parallel = True

    @classmethod
    def build_policy(cls, config: NetworkConfig, spec: EnvSpec) -> ActorCritic:
        return config.build_policy(spec)

    @classmethod
    def warm_start(cls, config: NetworkConfig, policy: ActorCritic) -> None:
        config.network.warm_start(policy)

    def __init__(self, config: ActorCriticConfig, policy: ActorCritic, env: BatchedEnv) -> None:
        super().__init__(config, policy, env)
        named = dict(policy.named_parameters())
        for prefix in config.freeze:
            if not (frozen := [name for name in named if f"{name}.".startswith(f"{prefix}.")]):
                raise unknown_name("layer to freeze", prefix, dict.fromkeys(name.rpartition(".")[0] for name in named))
            for name in frozen:
                named[name].requires_grad_(False)
        if not any(weights.requires_grad for weights in named.values()):
            raise InputError("freeze leaves nothing to train")
        for module in policy.modules():
            if isinstance(module, Normalizer) and config.anchor:
                module.frozen = True

    def captured(self, function: Function) -> Function:
        return super().captured(function) if self.policy.learns_in_fixed_shapes else function

    def build_optimizer(self, eps: float) -> FlatAdam:
        """The configured optimiser, over the policy's trainable weights."""
        kind = OPTIMIZERS[self.config.optimizer]
        optimizer = kind(self.policy, self.config.max_grad_norm, self.config.weight_decay, eps)
        if self.config.anchor:
            optimizer.penalty = PENALTIES["anchor"](self.policy, self.config.init, self.config.anchor)
        return optimizer

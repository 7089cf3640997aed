"""PPO under a limit on an episode's cost: a second critic, and a Lagrange multiplier on its advantages."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rollhouse.agents.ppo.agent import PPO, PPOConfig
from rollhouse.engine.agent import Rollout
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.nn.actor_critic import ActorCritic
from rollhouse.nn.constraints import EpisodeCost, Gains, PIDMultiplier, rank_within, relative_excess
from rollhouse.nn.optim import Rate
from rollhouse.nn.returns import RewardScaler
from rollhouse.nn.soap import OPTIMIZERS
from rollhouse.runs.config import setting


@dataclass(kw_only=True)
class PPOLagrangianConfig(PPOConfig):
    cost_limit: float = setting(25.0, "The most that an episode may cost on average.", low=0)
    multiplier: Literal["plain", "pid"] = setting("pid", "plain sums the excess cost; pid also reacts to it at once.")
    integral_gain: float = setting(0.02, "The multiplier's step in an update, for a cost far over the limit.", low=0)
    proportional_gain: float = setting(0.5, "pid: the weight of the present excess.", low=0)
    derivative_gain: float = setting(0.5, "pid: the weight of its rise.", low=0)


class PPOLagrangian(PPO):
    """PPO that keeps an episode's cost under a limit, by a plain or a PID multiplier."""

    Config = PPOLagrangianConfig
    config: PPOLagrangianConfig
    signal_count = 2

    def __init__(self, config: PPOLagrangianConfig, policy: ActorCritic, env: BatchedEnv) -> None:
        super().__init__(config, policy, env)
        # Kept out of the policy, so that `init` carries one between this agent, `ppo` and `bc`.
        self.cost_critic: nn.Module = copy.deepcopy(policy.critic)
        self.cost_optimizer = OPTIMIZERS[config.optimizer](self.cost_critic, config.max_grad_norm, config.weight_decay)
        self.cost_scaler = RewardScaler((env.num_envs, *policy.agent_shape), config.gamma).to(env.device)
        self.episode_cost = EpisodeCost().to(env.device)
        self.episode_cost.restart(env.max_episode_steps)
        pid = config.multiplier == "pid"
        self.gains = Gains(config.proportional_gain * pid, config.integral_gain, config.derivative_gain * pid)
        self.multiplier = PIDMultiplier().to(env.device)

    def begin(self, step: Step) -> None:
        if step.cost is None:
            raise InputError(f"ppo-lag needs an env that reports a cost, and {self.config.env} has none; use ppo")

    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        self.episode_cost.update(rollout.fields)
        self.multiplier.update(1 + relative_excess(self.episode_cost(), self.config.cost_limit), 1, self.gains)
        metrics = super().update(rollout, steps)
        return metrics | {"cost/estimate": self.episode_cost(), "cost/multiplier": self.multiplier.value}

    def rank(self, summary: dict[str, Any]) -> list[float]:
        return rank_within(self.config.cost_limit, summary)

    def _values(self, seen: Tensor) -> Tensor:
        return torch.cat([super()._values(seen), self.cost_critic(seen)], -1)

    def _signals(self, fields: Tensors, ended: Tensor) -> Tensor:
        cost = self.cost_scaler(fields["cost"], ended) if self.config.normalize_rewards else fields["cost"]
        return torch.cat([super()._signals(fields, ended), cost.unsqueeze(-1)], -1)

    def _objective(self, advantages: Tensor, returns: Tensor) -> Tensors:
        weight = self.multiplier.value
        advantage = (advantages[..., 0] - weight * advantages[..., 1]) / (1 + weight)
        return {"advantage": advantage, "return": returns[..., 0], "cost_return": returns[..., 1]}

    def _gradient_step(self, batch: Tensors, learning_rate: Rate, critic_only: bool, log: bool) -> Tensors:
        seen = self._infer(batch)[1]
        error = (self.cost_critic(seen).squeeze(-1) - batch["cost_return"]).square()
        loss = (error * batch.get("weight", 1)).mean()
        self.cost_optimizer.minimize(loss, learning_rate)
        return super()._gradient_step(batch, learning_rate, critic_only, log) | {"loss/cost_value": loss.detach()}

"""SafeDreamer (Huang et al., 2024): Dreamer with a model of costs, and a limit on what an episode may cost."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from rollhouse.agents.modelling import ModelLearner
from rollhouse.agents.safedreamer.config import SafeDreamerConfig
from rollhouse.agents.safedreamer.policy import DreamerPolicy
from rollhouse.engine import random
from rollhouse.engine.agent import Rollout
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors
from rollhouse.nn.actions import Categorical
from rollhouse.nn.constraints import Gains, augmented_penalty, rank_within, relative_excess
from rollhouse.nn.trailing import Trailing

PENALTY_STRENGTH = 1.0  # BSRP-Lag's μ
PROPORTIONAL_GAIN = DERIVATIVE_GAIN = 1.0  # OSRP-Lag's


class SafeDreamer(ModelLearner):
    """Learns a world model, and in it how to earn the most within a limit on an episode's cost."""

    Config = SafeDreamerConfig
    config: SafeDreamerConfig
    policy: DreamerPolicy

    @classmethod
    def build_policy(cls, config: SafeDreamerConfig, spec: EnvSpec) -> DreamerPolicy:
        return DreamerPolicy(config, spec)

    def __init__(self, config: SafeDreamerConfig, policy: DreamerPolicy, env: BatchedEnv) -> None:
        super().__init__(config, policy, env)
        self.actor_optimizer, self.critic_optimizer = map(self.build_optimizer, (policy.actor, policy.critics))
        self.slow_critics = Trailing(policy.critics)
        policy.episode_cost.restart(env.max_episode_steps)

    def begin(self, step: Step) -> None:
        if step.cost is None and self.config.constrained:
            warnings.warn(f"{self.config.env} reports no cost, so safedreamer runs as plain Dreamer", stacklevel=1)
            self.config.constrained = False

    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        config, policy = self.config, self.policy
        metrics: Tensors = {}
        self.store(rollout.fields)
        if "cost" in rollout.fields:
            policy.episode_cost.update(rollout.fields)
        if not self.warmed_up(steps):
            return {}
        # Real episodes say how far off the limit is, and imagination only says which way to go.
        excess = relative_excess(policy.episode_cost(), config.cost_limit)
        if config.constrained and config.form == "osrp-lag":
            gains = Gains(PROPORTIONAL_GAIN, config.multiplier_rate * max(1, config.updates), DERIVATIVE_GAIN)
            policy.multiplier.update(1 + excess, 1, gains)
        for key in self.keys(steps, config.updates):
            states, metrics = self.fit_model(random.fold(key, 0), steps)
            count = max(1, math.ceil(config.imagination_share * len(states)))
            starts = states[random.permutation(random.fold(key, 1), len(states))[:count]]
            metrics |= self.fit_behaviour(starts, excess, random.fold(key, 2), self.rate_factor(steps))
        if config.constrained:
            metrics |= {"cost/estimate": policy.episode_cost(), "cost/multiplier": policy.multiplier.value}
        return {**metrics}

    def fit_behaviour(self, starts: Tensor, excess: Tensor, key: Tensor, rate_factor: float) -> Tensors:
        config, policy = self.config, self.policy
        model, head, critics = policy.model, policy.actor.head, policy.critics
        discrete = isinstance(head, Categorical)

        keys = random.bits(random.bits(key, config.imagination_steps), len(starts))
        states, outputs, choices = [starts], [], []
        for own_keys, noise in zip(keys, model.latent.noise(random.fold(keys, -2)), strict=True):
            outputs.append(policy.actor(states[-1]))
            choices.append(head.choose(outputs[-1], None, own_keys, greedy=False))
            with torch.set_grad_enabled(not discrete):
                states.append(model.imagine(states[-1], head.features(choices[-1]), noise))
        trajectory = torch.stack(states)
        with torch.set_grad_enabled(not discrete):
            outlook = self.slow_critics.network.outlook(model, trajectory[1:], config.gamma, config.return_decay)
        critics.measure(outlook)
        value_loss, cost_value_loss, values = critics.losses(trajectory[:-1].detach(), outlook)

        # Continuous actions learn through the model's dynamics, and discrete ones by REINFORCE.
        log_prob, entropy = head.score(torch.stack(outputs), None, torch.stack(choices).detach())
        advantages = (torch.stack([outlook.returns, outlook.cost_returns]) - values) / critics.scales.view(2, 1, 1)
        gain, harm = ((advantages * log_prob if discrete else advantages) * outlook.weights).mean((1, 2))
        loss = -gain - config.entropy_weight * (entropy * outlook.weights).mean()
        if config.constrained and config.form == "bsrp-lag":
            excess = excess + (harm - harm.detach())
            penalty, raised = augmented_penalty(excess, policy.multiplier.value.clone(), PENALTY_STRENGTH)
            # A whole step would suit an actor that had converged, and this one has taken one gradient step.
            policy.multiplier.value.lerp_(raised, config.multiplier_rate)
            loss = loss + penalty
        self.actor_optimizer.minimize(loss, config.actor_learning_rate * rate_factor)
        self.critic_optimizer.minimize(value_loss + cost_value_loss, config.critic_learning_rate * rate_factor)
        self.slow_critics.follow(config.target_rate)

        metrics = {"loss/value": value_loss, "loss/cost_value": cost_value_loss, "policy/entropy": entropy.mean()}
        metrics |= {"policy/value": values[0].mean(), "policy/cost_value": values[1].mean() * model.cost_unit}
        return {name: value.detach() for name, value in metrics.items()}

    def rank(self, summary: dict[str, Any]) -> list[float]:
        return rank_within(self.config.cost_limit, summary) if self.config.constrained else super().rank(summary)

"""MAZero (Liu et al., 2024): MuZero for a team, with optimistic search and advantage-weighted policy optimisation."""

import math
import warnings

import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.agents.mazero.config import MAZeroConfig
from rollhouse.agents.mazero.policy import SearchPolicy
from rollhouse.agents.off_policy import OffPolicyAgent
from rollhouse.engine import random
from rollhouse.engine.agent import Decision, Rollout
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.evaluator import per_env
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, prefixed, section, tree_map
from rollhouse.errors import InputError
from rollhouse.nn.actions import ILLEGAL
from rollhouse.nn.returns import multi_step_returns
from rollhouse.nn.trailing import Trailing
from rollhouse.world_models.team_model import SCALARS

FIRST_CORRECTION = 0.4  # the exponent of the importance weights at the start
LEAST_ERROR = 1e-3
SEARCH_BATCH = 1024  # roots reanalysed at once


def action_weights(shares: Tensor, advantages: Tensor, temperature: float, most: float) -> Tensor:
    """AWPO: the visit shares, tilted towards the better actions."""
    return shares * (advantages / temperature).clamp(max=math.log(most)).exp() if temperature else shares


def policy_loss(logits: Tensor, actions: Tensor, weights: Tensor) -> Tensor:
    """The weighted cross-entropy of joint `actions` `[..., K, agents]` under `logits` `[..., agents, choices]`."""
    return -(weights * logits.log_softmax(-1).gather(-1, actions.transpose(-1, -2)).sum(-2)).sum(-1)


class MAZero(OffPolicyAgent):
    """A team with one reward and discrete actions plans by tree search in a model that it learns."""

    Config = MAZeroConfig
    config: MAZeroConfig
    policy: SearchPolicy
    action_spaces = (spaces.Discrete,)
    supports_teams = True

    @classmethod
    def build_policy(cls, config: MAZeroConfig, spec: EnvSpec) -> SearchPolicy:
        return SearchPolicy(config, spec)

    def __init__(self, config: MAZeroConfig, policy: SearchPolicy, env: BatchedEnv) -> None:
        if not config.simulations:
            raise InputError("training learns from the search, so it needs simulations; 0 is for a trained team")
        super().__init__(config, policy, env, config.unroll_steps + config.return_steps)
        self.optimizer, self.target = self.build_optimizer(policy), Trailing(policy)
        self.top_priority = torch.ones((), device=env.device)
        self.gradient_steps = torch.zeros((), dtype=torch.int64)

    def observe(self, step: Step, decision: Decision) -> Tensors:
        return prefixed("next", self.policy.stack(step.next_obs, decision.memory))

    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        config = self.config
        self._store(rollout.fields)
        if not self.warmed_up(steps) or not config.updates:
            return {}
        draw_key, search_key = self.keys(steps, 2)
        cells = self.replay.draw(draw_key, self.minibatch_size * config.updates, self.window, "priority")
        self._reanalyse(cells[: config.unroll_steps + 1, : round(config.reanalysis_share * cells.shape[1])], search_key)
        correction = FIRST_CORRECTION + (1 - FIRST_CORRECTION) * min(1.0, steps / config.correction_steps)
        importance = self.replay.read(cells[0], ["priority"])["priority"] ** -correction
        for part in range(config.updates):  # every minibatch gets its share of the reanalysed windows
            own, weights = cells[:, part :: config.updates], importance[part :: config.updates]
            losses, error, metrics = self.loss(self._batch(own))
            self.optimizer.minimize(
                (losses * weights).sum() / weights.sum(), config.learning_rate * self.rate_factor(steps)
            )
            priority = (error.nan_to_num() + LEAST_ERROR) ** config.priority_exponent
            self.replay.write(own[0], {"priority": priority})
            self.top_priority.copy_(priority.max())
            if self.gradient_steps.add_(1) % config.target_updates == 0:
                self.target.follow()
        if metrics["policy/value"].abs() > 0.8 * SCALARS.expand(torch.tensor(SCALARS.limit)):
            warnings.warn("values are near the most that the model can express; lower reward_scale", stacklevel=1)
        return {**metrics}

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensors]:
        """Each window's loss and first value error, and what to log. `batch` holds `[positions, B, ...]` tensors."""
        config, model, real, known = self.config, self.policy.model, batch["real"], batch["known"]
        latents, rewards = [self.policy.represent(tree_map(lambda inputs: inputs[0], section("input", batch)))], []
        for choice in batch["choice"][:-1]:
            latent, reward = model.advance(latents[-1], choice)
            latents.append(latent.lerp(latent.detach(), 0.5))  # the same values, with half the gradient
            rewards.append(reward)
        unrolled = torch.stack(latents)
        logits, values = model.predict(unrolled)
        with torch.no_grad():
            observed = self.policy.represent(tree_map(lambda inputs: inputs[:-1], section("next", batch)))

        shares, advantages = batch["found.shares"], batch["found.advantages"]
        if config.normalize_advantages:
            counted = shares * real.unsqueeze(-1)
            advantages = advantages - (shares * advantages).sum(-1, keepdim=True)
            advantages = advantages / ((counted * advantages.square()).sum() / counted.sum() + 1e-8).sqrt()
        weights = action_weights(shares, advantages, config.advantage_temperature, config.max_weight)
        # The search has no masks below its root, so the policy itself must learn to avoid illegal actions.
        logits = logits.masked_fill(~self.policy.available, ILLEGAL)
        terms = {
            "loss/policy": policy_loss(logits, batch["found.actions"], weights) * real,
            "loss/value": SCALARS.loss(values, batch["value"]) * known,
            "loss/reward": SCALARS.loss(torch.stack(rewards), batch["reward"][:-1] * real[:-1]) * known[:-1],
            "loss/consistency": model.inconsistency(unrolled[1:], observed) * real[:-1],
        }
        scales = (1, config.value_weight, 1, config.consistency_weight)
        losses = torch.stack([scale * term.sum(0) for scale, term in zip(scales, terms.values(), strict=True)]).sum(0)
        error = (SCALARS.decode(values[0].detach()) - batch["value"][0]).abs()
        metrics = {name: term.detach().mean() for name, term in terms.items()}
        return losses / config.unroll_steps, error, metrics | {"policy/value": batch["value"][0].mean()}

    @torch.no_grad()
    def _batch(self, cells: Tensor) -> Tensors:
        """Past a termination, rewards and values are zero. Past a time limit they are not `known`."""
        config, positions = self.config, self.config.unroll_steps + 1
        outcomes = self.replay.read(cells, ("reward", "terminated", "truncated")).values()
        windows = (values.unfold(0, positions, 1).transpose(1, 2) for values in outcomes)
        rewards, discount, last = multi_step_returns(*windows, config.gamma)  # type: ignore[call-arg, arg-type]
        reached = cells.gather(0, last + torch.arange(positions, device=cells.device).unsqueeze(1))
        after = self.replay.read(reached, (name for name in self.replay.fields if name.startswith("next.")))

        inputs = [name for name in self.replay.fields if name.startswith("input.")]  # only the first step's are used
        batch = self.replay.read(cells[:1], inputs)
        batch |= self.replay.read(cells[:positions], (name for name in self.replay.fields if name not in inputs))
        ended = (batch["terminated"] | batch["truncated"]).long()
        real = ended.cumsum(0) == ended
        value = (rewards + discount * self.target.network.value(section("next", after))) * real
        return batch | {"value": value, "real": real, "known": real | (batch["terminated"] & real).any(0)}

    @torch.no_grad()
    def _reanalyse(self, cells: Tensor, key: Tensor) -> None:
        """Search again from stored positions with the target model, and keep what it finds."""
        names = [name for name in self.replay.fields if name.startswith("input.")]
        for part in cells.unique().split(SEARCH_BATCH) if cells.numel() else ():
            stored = self.replay.read(part, [*names, "legal"])
            found = self.target.network.search(section("input", stored), stored["legal"], random.fold(key, part), True)
            self.replay.write(part, prefixed("found", found._asdict()))

    def _store(self, fields: Tensors) -> None:
        kept = ("input.", "next.", "found.", "legal", "choice", "terminated", "truncated")
        reward = per_env(fields["reward"], 2) * self.config.reward_scale
        self.replay.add(
            {name: values for name, values in fields.items() if name.startswith(kept)}
            | {"reward": reward, "priority": self.top_priority.expand_as(reward)}
        )
        self.policy.encoder.update_statistics(tree_map(lambda frames: frames[:, :, :, -1], section("input", fields)))

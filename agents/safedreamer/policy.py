"""How SafeDreamer acts: by its actor, or by constrained planning in its model, for all envs at once."""

from typing import Any

import torch
from torch import Tensor

from rollhouse.agents.common.model_learner import ModelPolicy
from rollhouse.agents.safedreamer.behaviour import Actor, Critics
from rollhouse.agents.safedreamer.config import SafeDreamerConfig
from rollhouse.engine import random
from rollhouse.engine.agent import Decision
from rollhouse.engine.capture import fused, loop
from rollhouse.engine.env import Step
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, prefixed
from rollhouse.nn.actions import Categorical
from rollhouse.nn.constraints import EpisodeCost, PIDMultiplier, require_limit

MOMENTUM = 0.1  # of the plan, between rounds
# The planner picks the plans whose cost the model underrates, so a safe plan may predict only a share of the limit.
FIRST_THRESHOLD, LEAST_THRESHOLD = 0.1, 0.01


def choose_elites(scores: Tensor, costs: Tensor, limit: float | Tensor, count: int) -> Tensor:
    """Indices on the last axis: the best that cost at most `limit` or, if those are too few, the cheapest."""
    safe = costs <= limit
    enough = safe.sum(-1, keepdim=True) >= count
    return torch.where(enough, scores.masked_fill(~safe, -torch.inf), -costs).topk(count).indices


def _default_threshold(policy: "DreamerPolicy", state: Tensors, prefix: str, *_: Any) -> None:
    """Weights that are stored without a threshold go on being stored so, unless a planner may steer it."""
    name = f"{prefix}threshold"
    if policy.plans:
        state.setdefault(name, torch.tensor(FIRST_THRESHOLD))
    policy.register_buffer("threshold", policy.threshold, name in state)


class DreamerPolicy(ModelPolicy):
    """The world model, actor and critics. Its memory is the RSSM's state, the last action and any plan."""

    threshold: Tensor  # the share of the cost limit up to which a plan counts as safe

    def __init__(self, config: SafeDreamerConfig, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.config, self.plans = config, config.form != "bsrp-lag"
        self.actor = Actor(spec.action_space, self.model.state_size, config.hidden_sizes)
        self.critics = Critics(self.model, config.hidden_sizes)
        self.multiplier, self.episode_cost = PIDMultiplier(), EpisodeCost()
        self.register_buffer("threshold", torch.tensor(FIRST_THRESHOLD))
        self.register_load_state_dict_pre_hook(_default_threshold)

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        shapes = {"state": [self.model.state_size], "action": [self.actor.head.feature_size]}
        shapes |= {"plan": [self.config.plan_steps, self.actor.head.feature_size]} if self.plans else {}
        return {name: torch.zeros(rows, *shape, device=device) for name, shape in shapes.items()}

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        model, head, inputs = self.model, self.actor.head, self.model.senses.prepare(step.obs)
        noise = None if greedy else model.latent.noise(random.fold(key, 0))
        state, remembered = model.observe(memory["state"], memory["action"], inputs, noise), {}
        if self.plans:
            # With a fixed key, the greedy action depends on the observations alone.
            plan, std = self.plan(state, memory["plan"], step.action_mask, torch.zeros_like(key) if greedy else key)
            if not greedy and not isinstance(head, Categorical):  # explore as the actor would: less as it learns
                std = head.moments(self.actor(state))[1].unsqueeze(1)
            choice = self._draw(plan[:, 0], std[:, 0], step.action_mask, random.fold(key, 1), greedy)
            remembered["plan"] = torch.cat([plan[:, 1:], torch.zeros_like(plan[:, :1])], 1)
        else:
            choice = head.choose(self.actor(state), step.action_mask, random.fold(key, 1), greedy)
        action = head.features(choice)
        record = prefixed("input", inputs) | {"action": action}
        return Decision(head.to_action(choice), {"state": state, "action": action} | remembered, record)

    @loop
    def plan(self, state: Tensor, plan: Tensor, mask: Tensor | None, key: Tensor) -> tuple[Tensor, Tensor]:
        """The constrained cross-entropy method. A plan is `[N, H, features]`: mean actions, or their probabilities."""
        config, head = self.config, self.actor.head
        if config.constrained:
            require_limit(config.cost_limit)
        if isinstance(head, Categorical):  # as a continuous plan's deviation starts again at 1
            plan = (plan + 1 / head.real.shape[1]) / 2
        std, start = torch.ones_like(plan), state.unsqueeze(1).expand(-1, config.candidates, -1).contiguous()
        for keys in self._candidate_keys(key):
            state, states, actions = start, [], []
            for step in range(config.plan_steps):
                legal = None if mask is None or step else mask.unsqueeze(1)
                state, action, keys = self._plan_step(state, plan[:, step, None], std[:, step, None], legal, keys)
                states.append(state)
                actions.append(action)
            plan, std = self._refit(plan, torch.stack(states), torch.stack(actions, 2))
        return plan, std

    @fused
    def _candidate_keys(self, key: Tensor) -> Tensor:
        """`[rounds, N, candidates]`. The first two children of `key` are `act`'s own."""
        return random.bits(random.bits(key, 2 + self.config.plan_iterations).T[2:], self.config.candidates)

    @fused
    def _plan_step(
        self, state: Tensor, plan: Tensor, std: Tensor, mask: Tensor | None, keys: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each candidate's next state, the action that led there, and its next key."""
        head, keys = self.actor.head, random.fold(keys, -2)
        guided = round(self.config.guided_share * self.config.candidates)
        choices = [self._propose(state[:, :guided], mask, keys[:, :guided])] if guided else []
        choices += [self._draw(plan, std, mask, keys[:, guided:], False)] if guided < keys.shape[1] else []
        action = head.features(torch.cat(choices, 1))
        return self.model.imagine(state, action, None), action, keys

    @fused
    def _refit(self, plan: Tensor, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The next plan and deviation, from states `[H, N, candidates, ...]` and actions with H third."""
        config, model = self.config, self.model
        imagined = self.critics.lambda_returns(model, states, config.gamma, 1)
        scores, costs = imagined.returns[0] / self.critics.scales[0], torch.zeros_like(imagined.returns[0])
        if config.constrained:  # what an episode would cost, were all of it like this stretch
            length = self.episode_cost.length
            costs = (imagined.costs * imagined.weights).sum(0) / imagined.weights.sum(0) * length * model.cost_unit
            costs = costs * (model.cost_moments[0] > 0)  # a model that never saw one still predicts a trace
        if config.constrained and config.form == "osrp-lag":
            scores = scores - self.multiplier.value * imagined.cost_returns[0] / self.critics.scales[1]
        limit = config.cost_limit * self.threshold if config.constrained else torch.inf
        best = choose_elites(scores, costs, limit, config.elites)
        elites = actions[torch.arange(len(best), device=best.device).unsqueeze(1), best]
        return elites.mean(1).lerp(plan, MOMENTUM), elites.std(1, correction=0)

    def _propose(self, state: Tensor, mask: Tensor | None, key: Tensor) -> Tensor:
        """The actor's samples, widened. They stay near what the model has seen, where it is harder to exploit."""
        head, outputs = self.actor.head, self.actor(state)
        if isinstance(head, Categorical):
            return head.choose(outputs, mask, key, False)
        mean, std = head.moments(outputs)
        return self._draw(mean, std.clamp(min=self.config.guided_std), mask, key, False)

    def _draw(self, plan: Tensor, std: Tensor, mask: Tensor | None, key: Tensor, greedy: bool) -> Tensor:
        head = self.actor.head
        if isinstance(head, Categorical):
            return head.choose(plan.clamp(min=1e-9).log().expand(*key.shape, -1), mask, key, greedy)
        return plan if greedy else torch.addcmul(plan, std, random.normal(key, head.feature_size))

"""A trained policy as a differentiable function of its input."""

from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.engine.agent import Policy
from rollhouse.engine.env import Step
from rollhouse.engine.joined_actions import MixedParts
from rollhouse.engine.spaces import from_dict
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.team import LINKS
from rollhouse.engine.tensors import Tensors, prefixed, section
from rollhouse.errors import InputError
from rollhouse.methods.pac_fno.network import TunedPolicy
from rollhouse.nn.actions import ILLEGAL, Categorical


class PolicyInput(NamedTuple):
    """All that an action depends on, `[B, ...]` each. Images may be floats from 0 to 255."""

    obs: Tensors
    memory: Tensors
    action_mask: Tensor | None = None

    def with_obs(self, changed: Tensors) -> "PolicyInput":
        return self._replace(obs=self.obs | changed)

    def fields(self) -> Tensors:
        mask = {} if self.action_mask is None else {"action_mask": self.action_mask}
        return prefixed("obs", self.obs) | prefixed("memory", self.memory) | mask

    @classmethod
    def of(cls, fields: Tensors) -> "PolicyInput":
        return cls(section("obs", fields), section("memory", fields), fields.get("action_mask"))


class DifferentiablePolicy:
    """Its outputs are logits `[B, (A), parts, choices]`, or else continuous actions `[B, (A), size]`."""

    def __init__(self, policy: Policy, spec: EnvSpec) -> None:
        policy = policy.tuned if isinstance(policy, TunedPolicy) else policy
        self.policy, self._agents = policy, spec.agent_shape
        self.discrete = not isinstance(spec.action_space, spaces.Box)
        if isinstance(spec.action_space, MixedParts):
            raise InputError("gradients can't be taken through actions that are partly discrete and partly continuous")
        if spec.team and not spec.team.equal_actions:
            raise InputError("gradients can't be taken through a team whose agents have different actions")
        if self.discrete and not isinstance(policy, ActorCritic):
            raise InputError(f"a {type(policy).__name__} gives no gradient of its discrete choices; ppo's and bc's do")

    def __call__(self, view: PolicyInput) -> Tensor:
        policy = self.policy
        if not isinstance(policy, ActorCritic):
            return self._decide(view)[0].flatten(1 + len(self._agents))
        outputs = policy(policy.prepare(from_dict(view.obs), view.memory), view.memory)[0]
        return policy.head.logits(outputs, view.action_mask) if isinstance(policy.head, Categorical) else outputs

    def memory_after(self, view: PolicyInput, actions: Tensor) -> Tensors:
        if not view.memory:
            return {}
        memory = self._decide(view)[1]
        policy = self.policy
        if isinstance(policy, ActorCritic) and "last_action" in memory:
            memory = memory | {"last_action": policy.head.features(policy.head.to_choice(actions))}
        return policy.drop_caches(memory)

    def divergence(self, outputs: Tensor, target: Tensor, temperature: float = 1.0) -> Tensor:
        """`[B, (A)]`: the KL divergence from the target, both softened by `temperature`; or the mean squared error."""
        if not self.discrete:
            return (outputs - target).square().mean(-1)
        log_probs, wanted = (outputs / temperature).log_softmax(-1), (target / temperature).log_softmax(-1)
        return functional.kl_div(log_probs, wanted, reduction="none", log_target=True).sum((-2, -1))

    def attack_loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """`[B, (A)]`: the log-odds against the target's action, which unlike a cross-entropy never saturate."""
        if not self.discrete:
            return self.divergence(outputs, target)
        chosen = target.argmax(-1, keepdim=True)
        others = outputs.scatter(-1, chosen, 2 * ILLEGAL).logsumexp(-1)
        return (others - outputs.gather(-1, chosen)[..., 0]).clamp(min=-1e4).sum(-1)

    def agrees(self, outputs: Tensor, target: Tensor) -> Tensor:
        """`[B, (A)]`: whether the greedy action is the target's; a continuous one, within 0.1 in each coordinate."""
        same = outputs.argmax(-1) == target.argmax(-1) if self.discrete else (outputs - target).abs() < 0.1
        return same.all(-1)

    def agreement(self, outputs: Tensor, target: Tensor) -> float:
        return self.agrees(outputs, target).float().mean().item()

    def _decide(self, view: PolicyInput) -> tuple[Tensor, Tensors]:
        some = next(iter(view.obs.values()))
        never = torch.zeros(len(some), dtype=torch.bool, device=some.device)
        reward = torch.zeros(len(some), *self._agents, device=some.device)
        alive = torch.ones_like(reward, dtype=torch.bool) if self._agents else None
        step = Step(from_dict(view.obs), reward, never, never, action_mask=view.action_mask, alive=alive)
        decision = self.policy.act(step, view.memory, never.long(), greedy=True)
        return decision.action, decision.memory


def gradient(total: Tensor, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """The gradient of the scalar `total` in each of `inputs`, or an error that says why there is none."""
    found = torch.autograd.grad(total, inputs, allow_unused=True) if total.requires_grad else (None,)
    if any(part is None for part in found):
        raise InputError("no gradient leads from the policy's action back to that part of its observation")
    return found  # type: ignore[return-value]


def team_attack_loss(
    victim: DifferentiablePolicy, view: PolicyInput, target: Tensor, links: Tensor, aimed: Tensor | None = None
) -> Tensor:
    """`[B]`: what an attacker of links maximises, over all the agents or those `aimed` at.

    The tanh spreads the budget over many agents, since it saturates once an agent's action has changed.
    """
    loss = victim.attack_loss(victim(view.with_obs({LINKS: links})), target)
    loss = (loss / 4).tanh() if victim.discrete else loss
    return loss.mean(1) if aimed is None else (loss * aimed).sum(1) / aimed.sum(1).clamp(min=1)

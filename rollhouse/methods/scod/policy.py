"""The policy that hands over to a fallback, and the evaluation callbacks that record it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.agents.policies.scripted import EXPERT
from rollhouse.agents.policies.user import Asker, Player
from rollhouse.engine import random
from rollhouse.engine.agent import Decision, Policy
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.spaces import layout, to_arrays, value_range
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, where_rows
from rollhouse.errors import InputError
from rollhouse.methods.scod.rule import Rejector
from rollhouse.nn.actions import Categorical
from rollhouse.objects import label_of, name_of
from rollhouse.training.evaluator import EpisodeCallback

Rule = Callable[[Tensor, Tensor, Tensor], Tensor]  # from confidence, features and keys, to the rows to hand over
Fallback = Callable[[Step, Tensor], Tensor]  # from a step and those rows, to actions for at least those
FallbackChoice = str | Callable[[Any], Any]


class HandOver(Policy):
    """A policy that defers to `fallback` where `rule` says so. Its memory holds the action that was taken.

    A team hands over as a whole.
    """

    capturable = False

    def __init__(self, policy: Policy, rule: Rule, fallback: Fallback) -> None:
        super().__init__()
        if not isinstance(policy, ActorCritic):
            raise InputError("hand-over needs a policy of ppo, bc or llarp; a team's must have --groups shared")
        self.policy, self.rule, self.fallback = policy, rule, fallback
        self.last: Tensors = {}  # of the latest step
        self.running: Tensor | None = None  # in an evaluation, the rows that are not idle
        self.labels = False  # whether to ask the fallback at every step, to see where the two disagree

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        return self.policy.initial_memory(rows, device)

    def forget(self, memory: Tensors, rows: Tensor) -> Tensors:
        return self.policy.forget(memory, rows)

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        inputs, head = self.policy.prepare(step.obs, memory), self.policy.head
        outputs, features, memory = self.policy(inputs, memory)
        record = self.policy.choose(outputs, inputs, step, memory, key, greedy).record
        own = choice = record["choice"]
        confidence, features = outputs.new_ones(len(own)), features.flatten(1)  # a Gaussian is as sure in every state
        if isinstance(head, Categorical):
            confidence = head.logits(outputs, step.action_mask).softmax(-1).amax(-1).flatten(1).prod(1)
        running = torch.ones_like(step.done) if self.running is None else self.running
        handed = self.rule(confidence, features, key) & running
        self.last = {"confidence": confidence, "features": features, "handed": handed}
        if self.labels or handed.any():
            advice = head.to_choice(self.fallback(step, running if self.labels else handed))
            choice = where_rows(handed, advice, own)
            if self.labels:
                self.last["disagreement"] = (head.features(own) - head.features(advice)).abs().flatten(1).mean(1)
        return self.policy.decide(choice, memory, record | {"choice": choice})


def above(rejector: Rejector, threshold: float) -> Rule:
    """The rule that hands over where the sampled score exceeds `threshold`."""
    return lambda confidence, features, keys: rejector.sample(confidence, features, keys) > threshold


def at_random(share: float) -> Rule:
    """The rule that hands over each step with probability `share`."""
    return lambda _, __, key: random.uniform(random.fold(key, -4), 1)[:, 0] < share


def is_expert(choice: FallbackChoice) -> bool:
    """Whether a fallback is `expert[:NAME]`."""
    return isinstance(choice, str) and choice.partition(":")[0] == EXPERT


def open_fallback(choice: FallbackChoice, spec: EnvSpec, env: BatchedEnv | None) -> Fallback:
    """`expert[:NAME]` of `env`; or a function from one observation to an action, or its name as `module:function`."""
    if is_expert(choice):
        if env is None:
            raise InputError("an expert needs its env; give the fallback as a function of the observation")
        return lambda *_: env.expert_action(str(choice).partition(":")[2] or None)
    name = name_of(choice)
    player, asker = Player(name, {}, is_alone=True), Asker(label_of(name), spec)
    unused = torch.tensor(np.clip(0, *value_range(spec.action_space)), dtype=layout(spec.action_space).torch_dtype)

    def ask(step: Step, rows: Tensor) -> Tensor:
        arrays, actions = to_arrays(step.obs), unused.expand(*step.reward.shape, *unused.shape).clone()
        for row in rows.nonzero()[:, 0].tolist():
            actions[row] = torch.tensor(asker.ask(player, step, arrays, row))
        return actions.to(rows.device)

    return ask


class HandOverCounter(EpisodeCallback):
    """Tells the policy which rows are running, and counts their steps and hand-overs."""

    def __init__(self, policy: HandOver) -> None:
        self._policy, self._steps, self._handed = policy, 0, 0

    @property
    def rate(self) -> float:
        return self._handed / self._steps

    def started(self, rows: dict[int, int], step: Step) -> None:
        if self._policy.running is None:
            self._policy.running = torch.zeros_like(step.done)
        self._policy.running[[*rows]] = True

    def stepped(self, rows: dict[int, int], actions: Tensor, step: Step) -> None:
        assert self._policy.running is not None
        self._policy.running &= ~step.done
        self._steps += len(rows)
        self._handed += int(self._policy.last["handed"][[*rows]].sum())


class StateRecorder(HandOverCounter):
    """Records each state's confidence, features and episode, and how far the policy disagrees with its fallback."""

    def __init__(self, policy: HandOver) -> None:
        super().__init__(policy)
        policy.labels = True
        self._states: list[Tensors] = []

    def stepped(self, rows: dict[int, int], actions: Tensor, step: Step) -> None:
        super().stepped(rows, actions, step)
        episode = torch.tensor([*rows.values()], device=actions.device)
        self._states.append({name: own[[*rows]] for name, own in self._policy.last.items()} | {"episode": episode})

    def states(self) -> Tensors:
        return {name: torch.cat([step[name] for step in self._states]) for name in self._states[0]}

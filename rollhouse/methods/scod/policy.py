"""The policy that hands over to a fallback, and the evaluation callbacks that record it."""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.agents.policies.scripted import EXPERT
from rollhouse.engine import random
from rollhouse.engine.agent import Decision, Policy
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.spaces import Codec, to_arrays
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, prefixed, where_rows
from rollhouse.errors import InputError
from rollhouse.imports import resolve
from rollhouse.training.evaluator import EpisodeCallback

Rule = Callable[[Tensor, Tensor, Tensor], Tensor]  # from confidence, features and keys, to the rows to hand over
Fallback = Callable[[Step, Tensor], Tensor]  # from a step and those rows, to actions for at least those
FallbackChoice = str | Callable[[Any], Any]


class HandOver(Policy):
    """A policy that defers to `fallback` where `rule` says so. Its memory holds the action that was taken."""

    capturable = False

    def __init__(self, policy: Policy, spec: EnvSpec, rule: Rule, fallback: Fallback) -> None:
        super().__init__()
        if not isinstance(policy, ActorCritic) or spec.team or not isinstance(spec.action_space, spaces.Discrete):
            raise InputError("hand-over needs a policy of ppo, bc or llarp, for one agent with Discrete actions")
        self.policy, self.rule, self.fallback = policy, rule, fallback
        self.last: Tensors = {}  # of the latest step

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        return self.policy.initial_memory(rows, device)

    def forget(self, memory: Tensors, rows: Tensor) -> Tensors:
        return self.policy.forget(memory, rows)

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        inputs, head = self.policy.prepare(step.obs, memory), self.policy.head
        logits, features, memory = self.policy(inputs, memory)
        own = choice = head.choose(logits, step.action_mask, key, greedy)
        legal = logits if step.action_mask is None else logits.masked_fill(~step.action_mask, -1e9)
        confidence = legal.softmax(-1).amax(-1)
        handed = self.rule(confidence, features, key)
        if handed.any():
            choice = where_rows(handed, head.to_choice(self.fallback(step, handed)), own)
        self.last = {"confidence": confidence, "features": features, "own": head.to_action(own), "handed": handed}
        return self.policy.decide(choice, memory, prefixed("input", inputs) | {"choice": choice})


def above(score: Callable[[Tensor, Tensor], Tensor], threshold: float) -> Rule:
    """The rule that hands over where `score` exceeds `threshold`."""
    return lambda confidence, features, _: score(confidence, features) > threshold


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
    function = resolve(choice) if isinstance(choice, str) else choice
    codec = Codec(spec.observation_space)
    space = spec.action_space
    if not callable(function) or not isinstance(space, spaces.Discrete):
        raise InputError("a fallback is expert[:NAME], or a function from an observation to a Discrete action")

    def ask(step: Step, rows: Tensor) -> Tensor:
        arrays, actions = to_arrays(step.obs), torch.full_like(rows, int(space.start), dtype=torch.int64)
        for row in rows.nonzero()[:, 0].tolist():
            if not space.contains(answer := function(codec.decode(arrays, row))):
                raise InputError(f"the fallback returned {answer!r}, which is not an action of {space}")
            actions[row] = int(answer)
        return actions

    return ask


class HandOverCounter(EpisodeCallback):
    """Counts the steps of running episodes, and those among them that were handed over."""

    def __init__(self, policy: HandOver) -> None:
        self._policy, self._steps, self._handed = policy, 0, 0

    @property
    def rate(self) -> float:
        return self._handed / self._steps

    def stepped(self, rows: dict[int, int], actions: Tensor, step: Step) -> None:
        self._steps += len(rows)
        self._handed += int(self._policy.last["handed"][[*rows]].sum())


class StateRecorder(EpisodeCallback):
    """Records each state's confidence, features and episode, and whether the action differed from the `expert`'s."""

    def __init__(self, policy: HandOver, expert: Callable[[], Tensor] | None) -> None:
        self._policy, self._expert = policy, expert
        self._steps: list[Tensors] = []

    def started(self, rows: dict[int, int], step: Step) -> None:
        self._label = self._expert().clone() if self._expert else None

    def stepped(self, rows: dict[int, int], actions: Tensor, step: Step) -> None:
        last = self._policy.last
        seen = last | ({} if self._label is None else {"wrong": last["own"] != self._label})
        episode = torch.tensor([*rows.values()], device=actions.device)
        self._steps.append({name: values[[*rows]] for name, values in seen.items()} | {"episode": episode})
        self.started(rows, step)

    def states(self) -> Tensors:
        return {name: torch.cat([step[name] for step in self._steps]) for name in self._steps[0]}

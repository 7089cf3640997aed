"""Collecting rollouts: the loop of `agent.act` and `env.step`, and the buffer that it fills."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.agent import Agent, Rollout
from rollhouse.engine.capture import CapturedStep
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.masks import require_legal_action
from rollhouse.engine.spaces import as_dict, from_dict
from rollhouse.engine.tally import EpisodeTally
from rollhouse.engine.tensors import Tensors, prefixed, section, tree_map
from rollhouse.errors import EnvError


class RolloutBuffer:
    """`[horizon, N, ...]` storage, laid out by the first write of each field."""

    def __init__(self, horizon: int) -> None:
        self.horizon = horizon
        self.fields: Tensors = {}
        self._rows: dict[str, tuple[Tensor, ...]] = {}

    def write(self, index: Tensor | int, values: dict[str, Tensor | None]) -> None:
        rows, sources = [], []
        for name, value in values.items():
            if value is None:
                continue
            if name not in self.fields:
                self.fields[name] = value.new_zeros(self.horizon, *value.shape)
                self._rows[name] = self.fields[name].unbind()
            if isinstance(index, int):
                rows.append(self._rows[name][index])
                sources.append(value)
            else:
                self.fields[name].index_copy_(0, index.view(1), value.unsqueeze(0))
        if rows:
            torch._foreach_copy_(rows, sources)


class Collector:
    """Steps `env` with `agent`, `horizon` steps at a time. Episodes run on across rollouts.

    `first_row` is the number of envs that other processes hold before ours, so that each env has its own streams.
    With a `backend`, the step is compiled by it and, on CUDA, captured.
    """

    _step: Step

    def __init__(
        self, env: BatchedEnv, agent: Agent, horizon: int, seed: int, first_row: int = 0, backend: str | None = None
    ) -> None:
        self.env, self.agent, self.buffer = env, agent, RolloutBuffer(horizon)
        self.tally = EpisodeTally(env.num_envs, env.device)
        rows = torch.arange(env.num_envs, device=env.device) + first_row
        self._keys = random.fold(rows + random.derive_seed(seed, "actions"), 0)
        self._clock = torch.zeros((), dtype=torch.int64, device=env.device)
        self._in_place = backend is not None and agent.policy.capturable
        self._run_step: Callable[[], None] = self._tick
        if backend is not None and self._in_place:
            self._run_step = CapturedStep(self._tick, env.device, backend)

        # An agent that doesn't look at the steps' outcomes has no use for their last views.
        env.autoreset, env.keep_final = True, type(agent).observe is not Agent.observe
        self._adopt(env.reset(seed=random.derive_seed(seed, "envs") % 2**30 + first_row))
        agent.begin(self._step)
        self._memory = agent.policy.initial_memory(env.num_envs, env.device)

    @torch.no_grad()
    def collect(self) -> Rollout:
        self._memory = self.agent.policy.drop_caches(self._memory)
        first_memory = tree_map(torch.clone, self._memory)
        if self._clock.is_cpu and not self._in_place:
            self._collect_on_host()
        else:
            for _ in range(self.buffer.horizon):
                self._run_step()
        fields = dict(self.buffer.fields)
        if not self._clock.is_meta:
            self._check(fields)
        fields["elapsed"] = self.tally.add(fields)
        return Rollout(fields, first_memory, self._memory, self._step)

    def empty(self) -> Rollout:
        return Rollout({}, self._memory, self._memory, self._step)

    def _collect_on_host(self) -> None:
        start, horizon = int(self._clock), self.buffer.horizon
        for index, key in enumerate(random.fold(self._keys, torch.arange(start, start + horizon).unsqueeze(1))):
            require_legal_action(self._step.action_mask, self._step.alive)
            self._advance(index, key)
        self._clock.fill_(start + horizon)

    def _tick(self) -> None:
        """One step, by a clock on the device."""
        self._advance(self._clock % self.buffer.horizon, random.fold(self._keys, self._clock))
        self._clock.add_(1)

    def _advance(self, index: Tensor | int, key: Tensor) -> None:
        step, agent = self._step, self.agent
        decision = agent.act(step, self._memory, key)
        # Written before the env moves on, because the record may alias the env's own tensors.
        self.buffer.write(index, {**decision.record, "action_mask": step.action_mask, "alive": step.alive})
        step = self.env.step(decision.action)
        outcome = {"reward": step.reward, "cost": step.cost, "success": step.success}
        flags = {"terminated": step.terminated, "truncated": step.truncated}
        self.buffer.write(index, {**agent.observe(step, decision), **outcome, **flags})
        memory = agent.policy.forget(decision.memory, step.done) if decision.memory else decision.memory
        if self._in_place:
            tree_map(Tensor.copy_, _tensors_of(self._step), _tensors_of(step))
            tree_map(Tensor.copy_, self._memory, memory)
        else:
            self._step, self._memory = step, memory

    def _check(self, fields: Tensors) -> None:
        require_legal_action(fields.get("action_mask"), fields.get("alive"))
        for name in ("reward", "cost"):
            if name in fields and not math.isfinite(fields[name].sum(dtype=torch.float64)):
                env = int((~fields[name].isfinite()).nonzero()[0, 1])
                raise EnvError(f"env {env} returned a non-finite {name}")

    def _adopt(self, step: Step) -> None:
        self._step = _step_of(tree_map(torch.clone, _tensors_of(step)))

    def state_dict(self) -> Tensors:
        return (
            prefixed("env", self.env.state_dict())
            | prefixed("step", _tensors_of(self._step))
            | prefixed("memory", self.agent.policy.drop_caches(self._memory))
            | prefixed("tally", self.tally.running)
            | {"clock": self._clock}
        )

    def load_state_dict(self, state: Tensors) -> None:
        """Call before the first `collect`."""
        state = {name: tensor.to(self.env.device) for name, tensor in state.items()}
        self._clock.copy_(state["clock"])
        restarted = self.env.load_state_dict(section("env", state))
        if restarted is not None:
            self._adopt(restarted)
            return
        self._adopt(_step_of(section("step", state)))
        self._memory, self.tally.running = section("memory", state), section("tally", state)


_CARRIED = ("reward", "terminated", "truncated", "cost", "success", "action_mask", "state", "alive")


def _tensors_of(step: Step) -> Tensors:
    """What the next action may depend on: all of a step but its last views."""
    present = {name: getattr(step, name) for name in _CARRIED if getattr(step, name) is not None}
    return present | prefixed("obs", as_dict(step.obs)) | prefixed("extras", step.extras)


def _step_of(tensors: Tensors) -> Step:
    carried = {name: tensors[name] for name in _CARRIED if name in tensors}
    return Step(from_dict(section("obs", tensors)), extras=section("extras", tensors), **carried)

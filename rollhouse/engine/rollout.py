"""Collecting rollouts: the loop of `agent.act` and `env.step`, and the buffer that it fills."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.agent import Decision, Learner, Rollout
from rollhouse.engine.capture import captured, fused
from rollhouse.engine.env import BatchedEnv, Step, step_of, tensors_of
from rollhouse.engine.episode_statistics import MEASURE, EpisodeStatistics
from rollhouse.engine.execution import current_execution
from rollhouse.engine.infos import LATE_FIELDS, measures_in
from rollhouse.engine.masks import lacks_action, require_legal_action
from rollhouse.engine.native import NativeEnv
from rollhouse.engine.tensors import Tensors, copy_into, on_host, prefixed, section, tree_map
from rollhouse.errors import EnvError

_CARRIED_LATE = ("cost", "success", "action_mask")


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
            if name not in self.fields:  # an external env may begin to report a field in mid-rollout
                self.fields[name] = value.new_full((self.horizon, *value.shape), LATE_FIELDS.get(name, 0))
                self._rows[name] = self.fields[name].unbind() if isinstance(index, int) else ()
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
    """

    _step: Step

    def __init__(self, env: BatchedEnv, agent: Learner, horizon: int, seed: int, first_row: int = 0) -> None:
        self.env, self.agent, self.buffer = env, agent, RolloutBuffer(horizon)
        device = env.device
        rows = torch.arange(env.num_envs, device=device) + first_row
        self._keys = random.fold(rows + random.derive_seed(seed, "actions"), 0)
        self._clock = torch.zeros((), dtype=torch.int64, device=device)
        self._has_fault = torch.zeros((), dtype=torch.bool, device=device)  # what a rollout off the host can't raise

        self._in_place = current_execution().off_host(device) and agent.policy.capturable
        self._act, self._store, self._tick = self._act_on_device, self._store_on_device, self._whole_step
        self._summarise = captured(self._count_episodes, device)
        if self._in_place and env.capturable:
            self._tick = captured(fused(self._whole_step), device)
        elif self._in_place:  # the env steps between two graphs
            self._act, self._store = captured(fused(self._act), device), captured(fused(self._store), device)

        env.autoreset, env.keep_final = True, agent.needs_final_obs
        self._adopt(env.reset(seed=random.derive_seed(seed, "envs") % 2**30 + first_row))
        measures = measures_in(env, self._step)
        self._measures = {MEASURE + measure.name: measure.source for measure in measures}
        agents = env.team.names if env.team else ()
        self.statistics = EpisodeStatistics(env.num_envs, device, agents, [measure.name for measure in measures])
        agent.begin(self._step)
        self._memory = tree_map(torch.clone, agent.policy.initial_memory(env.num_envs, device))

    @torch.no_grad()
    def collect(self) -> Rollout:
        """The next rollout, of `[horizon, N, ...]` fields."""
        kept = self.agent.policy.drop_caches(self._memory)
        first_memory = tree_map(torch.clone, kept)
        # A graph needs its tensors to stay, so there a dropped cache is zeroed.
        dropped = {name: cache.zero_() for name, cache in self._memory.items() if self._in_place and name not in kept}
        self._set_memory(kept | dropped)
        if on_host(self._clock):
            start, horizon = int(self._clock), self.buffer.horizon
            for index, key in enumerate(random.fold(self._keys, torch.arange(start, start + horizon).unsqueeze(1))):
                require_legal_action(self._step.action_mask, self._step.alive)
                decision = self._decide(index, key)
                self._record(index, self.env.step(decision.action), decision)
            self._clock.fill_(start + horizon)
            self._check()
        else:
            for _ in range(self.buffer.horizon):
                self._tick()
        fields = {name: values for name, values in self.buffer.fields.items() if name not in self._measures}
        fields["elapsed"] = self._summarise(dict(self.buffer.fields))
        return Rollout(fields, first_memory, self._memory, self._step)

    def empty(self) -> Rollout:
        """A rollout with no steps, for an agent that learns from stored data."""
        return Rollout({}, self._memory, self._memory, self._step)

    def read(self, logged: Mapping[str, Tensor | float]) -> dict[str, float]:
        """An update's scalars as floats. It is the only device sync, and also fetches episode statistics and errors."""
        on_device = {name: value for name, value in logged.items() if isinstance(value, Tensor) and not on_host(value)}
        scalars = torch.cat(
            [
                self._has_fault.view(1),
                self.statistics.sums,
                *(value.detach().view(1).to(self.env.device) for value in on_device.values()),
            ]
        )
        has_fault, *values = scalars.tolist()
        if has_fault:
            self._check()
        self.statistics.take(values[: len(self.statistics.sums)], self.buffer.fields)
        found = {**logged, **dict(zip(on_device, values[len(self.statistics.sums) :], strict=True))}
        return {name: value.item() if isinstance(value, Tensor) else float(value) for name, value in found.items()}

    def _whole_step(self) -> None:
        decision = self._act()
        self._store(self.env.step(decision.action), decision)

    def _act_on_device(self) -> Decision:
        return self._decide(self._clock % self.buffer.horizon, random.fold(self._keys, self._clock))

    def _store_on_device(self, step: Step, decision: Decision) -> None:
        self._record(self._clock % self.buffer.horizon, step, decision)
        self._clock.add_(1)

    def _decide(self, index: Tensor | int, key: Tensor) -> Decision:
        step = self._step
        decision = self.agent.act(step, self._memory, key)
        # Written before the env moves on, because the record may alias the env's own tensors.
        self.buffer.write(index, {**decision.record, "action_mask": step.action_mask, "alive": step.alive})
        return decision

    def _record(self, index: Tensor | int, step: Step, decision: Decision) -> None:
        agent = self.agent
        outcome = {"reward": step.reward, "cost": step.cost, "success": step.success, "score": step.score}
        flags = {"terminated": step.terminated, "truncated": step.truncated}
        for field, source in self._measures.items():
            outcome[field] = step.extras[source]
        self.buffer.write(index, {**agent.observe(step, decision), **outcome, **flags})
        self._set_memory(agent.policy.forget(decision.memory, step.done) if decision.memory else decision.memory)
        if self._in_place:
            if any((getattr(self._step, name) is None) != (getattr(step, name) is None) for name in _CARRIED_LATE):
                self._adopt(step)
            copy_into(tensors_of(self._step), tensors_of(step))
        else:
            self._step = step

    def _set_memory(self, memory: Tensors) -> None:
        if self._in_place:
            copy_into(self._memory, memory)
        else:
            self._memory = memory

    @fused
    def _count_episodes(self, fields: Tensors) -> Tensor:
        if not on_host(self._has_fault):
            faults = [~fields[name].isfinite().all() for name in ("reward", "cost") if name in fields]
            if "action_mask" in fields:
                faults.append(lacks_action(fields["action_mask"], fields.get("alive")).any())
            if isinstance(env := self.env.unwrapped, NativeEnv):
                faults.append(env.illegal.any())
            self._has_fault.copy_(torch.stack(faults).any())
        return self.statistics.add(fields)

    def _check(self) -> None:
        fields = self.buffer.fields
        require_legal_action(fields.get("action_mask"), fields.get("alive"))
        if isinstance(self.env.unwrapped, NativeEnv):
            self.env.unwrapped.require_legal_actions()
        for name in ("reward", "cost"):
            if name in fields and not math.isfinite(fields[name].sum(dtype=torch.float64)):
                env = int((~fields[name].isfinite()).nonzero()[0, 1])
                raise EnvError(f"env {env} returned a non-finite {name}")

    def _adopt(self, step: Step) -> None:
        self._step = step_of(tree_map(torch.clone, tensors_of(step)))

    def state_dict(self) -> Tensors:
        return (
            prefixed("env", self.env.state_dict())
            | prefixed("step", tensors_of(self._step))
            | prefixed("memory", self.agent.policy.drop_caches(self._memory))
            | prefixed("tally", self.statistics.state_dict())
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
        self._adopt(step_of(section("step", state)))
        self._memory = (self._memory if self._in_place else {}) | section("memory", state)
        self.statistics.load_state_dict(section("tally", state))

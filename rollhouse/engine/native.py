"""The base of envs written as pure tensor functions. It supplies seeding, time limits, masks and autoreset."""

import copy
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.capture import captured, capturing, fused
from rollhouse.engine.clock import next_episode, step_key, tick_on_host
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.execution import current_execution, executing
from rollhouse.engine.jit import njit
from rollhouse.engine.spaces import Space, layout
from rollhouse.engine.tensors import Obs, Tensors, copy_into, on_host, prefixed, section, tree_map, where_rows
from rollhouse.errors import EnvError, InputError

SMALL_BATCH = 4096  # up to this many values, observing every row is faster than selecting the ended ones


@dataclass(slots=True)
class Outcome:
    """What one transition yields, beside the next state. The fields are those of `Step`."""

    reward: Tensor
    terminated: Tensor
    cost: Tensor | None = None
    success: Tensor | None = None
    extras: Tensors = field(default_factory=dict)


class NativeEnv(BatchedEnv):
    """Subclasses set the spaces and write `initial`, `transition` and `observe`.

    These take and return a dict of `[rows, ...]` tensors. They must work on any number of rows, write to none of their
    arguments, keep fixed shapes, and read no tensor's value unless `on_host` allows it.
    """

    capturable = True
    # Set to False to spare deriving a key at each step; `transition` then must not use the one it gets.
    stochastic = True

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
    ) -> None:
        if num_envs < 1:
            raise InputError(f"num_envs must be at least 1, not {num_envs}")
        if max_episode_steps is not None:
            if not isinstance(max_episode_steps, int) or max_episode_steps < 1:
                raise InputError(f"max_episode_steps must be a whole number from 1, not {max_episode_steps!r}")
            self.max_episode_steps = max_episode_steps
        self.num_envs, self.device = num_envs, torch.empty(0, device=device).device  # with its index
        self.state: Tensors = {}
        self._final_buffer: Obs | None = None
        self._fixed: Tensors | None = None  # `state`, while it is written in place
        self._execution = current_execution()
        # Off the host: the rows that got an illegal action, and whether there are any, where the host may read it.
        self.illegal = torch.zeros(num_envs, dtype=torch.bool, device=self.device)
        self._any_illegal = torch.zeros((), dtype=torch.bool, pin_memory=self.device.type == "cuda")
        zeros = torch.zeros(num_envs, dtype=torch.int64, device=self.device)
        self._clock = {"key": self._seed_keys(seed), "elapsed": zeros}

    @abstractmethod
    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        """The first state for each `key` `[rows]`. Where `task` `[rows]` is None or negative, the env draws one."""

    @abstractmethod
    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        """The next state and the step's outcome, for `actions` `[rows, ...]` and a random `key` `[rows]`."""

    @abstractmethod
    def observe(self, state: Tensors) -> Obs:
        """The observation `[rows, ...]` of `state`."""

    def legal_actions(self, state: Tensors) -> Tensor | None:
        """`Step.action_mask`, where the env has one."""
        return None

    def global_state(self, state: Tensors) -> Tensor | None:
        """`Step.state`, where the env has one."""
        return None

    def living_agents(self, state: Tensors) -> Tensor | None:
        """`Step.alive`, in a team."""
        return None

    def idle_extras(self, state: Tensors) -> Tensors:
        """`Step.extras` for rows that took no step, as after a reset. Any that are left out are zeros."""
        return {}

    def reset(
        self, *, seed: int | Tensor | None = None, mask: Tensor | None = None, task: Tensor | None = None
    ) -> Step:
        if mask is not None and not self.state:
            raise InputError("the first reset must cover every env, so it takes no mask")
        self._check_rows(seed=seed, mask=mask, task=task)
        self.require_legal_actions()
        if task is not None and self.task_splits is None:
            raise InputError(f"{type(self).__name__} has no task set to pick from")
        if (
            task is not None
            and self.task_splits is not None
            and _readable(task)
            and task.max() >= len(self.task_splits)
        ):
            raise InputError(f"there is no task {int(task.max())}: the env has {len(self.task_splits)} tasks")
        key = self._clock["key"]
        if isinstance(seed, Tensor):
            key = torch.where(seed >= 0, self._seed_keys(seed), key)
        elif seed is not None:
            key = self._seed_keys(seed)
        clock, starts = next_episode(key)
        state = self.initial(starts, task)
        if mask is not None:
            state, clock = where_rows(mask, state, self.state), where_rows(mask, clock, self._clock)
        self._commit(state, clock)
        return self._view(state, self._idle(state), torch.zeros_like(key, dtype=torch.bool))

    def step(self, actions: Tensor, active: Tensor | None = None) -> Step:
        if not self.state:
            raise InputError("call reset() before step()")
        if not isinstance(actions, Tensor) or actions.device != self.device:
            actions = torch.as_tensor(actions, device=self.device)
        if on_host(actions):
            return self._advance(actions, active)
        if capturing() or not self._execution.off_host(self.device):
            return self._fused_advance(actions, active)
        step, illegal = self._captured_step(actions, active, autoreset=self.autoreset, keep_final=self.keep_final)
        # Waiting for the device would cost more than the step, so a later call may be the one that raises.
        if self._any_illegal.copy_(illegal, non_blocking=True).item():
            self.require_legal_actions()
        # A consumer may change the dicts, and the graph returns the same ones each time.
        return replace(step, obs={**step.obs} if isinstance(step.obs, dict) else step.obs, extras={**step.extras})

    def require_legal_actions(self) -> None:
        """Raise the error that a step off the host could only note."""
        if _readable(self.illegal) and self.illegal.any():
            row = int(self.illegal.nonzero()[0])
            self.illegal.zero_()
            raise InputError(f"env {row} was given an action outside {self.action_space}, at this or an earlier step")

    @fused
    def _step_alone(self, actions: Tensor, active: Tensor | None, **settings: bool) -> tuple[Step, Tensor]:
        """For a caller that has no graph of its own. The `settings` only tell one graph from another."""
        return self._advance(actions, active), self.illegal.any()

    @fused
    def _fused_advance(self, actions: Tensor, active: Tensor | None) -> Step:
        return self._advance(actions, active)

    def _advance(self, actions: Tensor, active: Tensor | None) -> Step:
        actions = self._checked(actions, active)
        host, key = on_host(actions), self._clock["key"]
        # Off the host `_commit` overwrites the state in place, so nothing returned may alias it.
        before = self.state if host else tree_map(torch.clone, self.state)
        state, outcome = self.transition(before, actions, step_key(self._clock) if self.stochastic else key)
        if (outcome.cost is None, outcome.success is None) != self._lacks:
            outcome = self._completed(outcome, before)
        if host and self.autoreset and active is None:
            return self._autoreset(
                state, outcome, *tick_on_host(self._clock, outcome.terminated, self.max_episode_steps)
            )

        elapsed = self._clock["elapsed"] + 1
        if self.max_episode_steps is None:
            truncated = torch.zeros_like(outcome.terminated)
        else:
            truncated = (elapsed >= self.max_episode_steps) & ~outcome.terminated
        if active is not None:
            state, truncated = where_rows(active, state, before), truncated & active
            elapsed = torch.where(active, elapsed, elapsed - 1)
            outcome = _merge_outcomes(active, outcome, self._idle(before))
        clock = {"key": key, "elapsed": elapsed}
        if not self.autoreset:
            self._commit(state, clock)
            return self._view(state, outcome, truncated)

        done, (fresh_clock, starts) = outcome.terminated | truncated, next_episode(key)
        clock = where_rows(done, fresh_clock, clock)
        if host:
            rows = done.nonzero()[:, 0]
            return self._autoreset(state, outcome, clock, truncated, (rows, starts[rows]) if len(rows) else None)
        last, state = state, where_rows(done, self.initial(starts, None), state)
        self._commit(state, clock)
        step = self._view(state, outcome, truncated)
        if self.keep_final:
            step.final_obs = self.observe(last)
            step.final_state, step.final_alive = self.global_state(last), self.living_agents(last)
        return step

    def state_dict(self) -> Tensors:
        self.require_legal_actions()
        return tree_map(torch.clone, prefixed("state", self.state) | prefixed("clock", self._clock))

    def load_state_dict(self, state: Tensors) -> None:
        state = {name: tensor.to(self.device, copy=True) for name, tensor in state.items()}
        self._commit(section("state", state), section("clock", state))

    def _seed_keys(self, seed: int | Tensor) -> Tensor:
        if not isinstance(seed, Tensor):
            if seed < 0:
                raise InputError(f"a seed must not be negative, and is {seed}")
            seed = torch.arange(self.num_envs, device=self.device) + int(seed) % 2**62
        return random.fold(seed, 0)

    def _autoreset(
        self, last: Tensors, outcome: Outcome, clock: Tensors, truncated: Tensor, ended: tuple[Tensor, Tensor] | None
    ) -> Step:
        """On the host, only the rows that have `ended` start afresh, from the keys that come with them."""
        state = last
        if ended:
            rows, fresh = ended[0], self.initial(ended[1], None)
            state = {name: tensor.index_copy(0, rows, fresh[name]) for name, tensor in last.items()}
        self.state, self._clock = state, clock
        step = self._view(state, outcome, truncated)
        if self.keep_final and ended:
            step.final_obs = self._final_obs(last, rows, step.obs)
            step.final_state, step.final_alive = self.global_state(last), self.living_agents(last)
        elif self.keep_final:
            step.final_obs, step.final_state, step.final_alive = step.obs, step.state, step.alive
        return step

    def _commit(self, state: Tensors, clock: Tensors) -> None:
        first = not self.state
        if on_host(clock["key"]) and not first:
            self.state, self._clock = state, clock
        elif self._fixed is self.state:  # a graph needs fixed addresses
            copy_into(self.state | prefixed("clock", self._clock), state | prefixed("clock", clock))
        else:
            self.state, self._clock = (tree_map(_owned, tensors) for tensors in (state, clock))
            self._fixed = self.state
        if first:
            self._read_action_space()
            self._read_outcome()
            with executing(self._execution):
                self._captured_step = captured(self._step_alone, self.device) if self.capturable else self._step_alone

    def _final_obs(self, last: Tensors, rows: Tensor, obs: Obs) -> Obs:
        if isinstance(obs, Tensor) and obs.numel() <= SMALL_BATCH:
            return self.observe(last)
        # Drawing only the ended rows, into a kept buffer, spares the CPU a second batch of frames.
        if self._final_buffer is None:
            self._final_buffer = tree_map(torch.zeros_like, obs)
        ended = self.observe(tree_map(lambda tensor: tensor.index_select(0, rows), last))
        return tree_map(lambda buffer, values: buffer.index_copy_(0, rows, values), self._final_buffer, ended)

    def _idle(self, state: Tensors) -> Outcome:
        reward = torch.zeros(self.num_envs, *([len(self.team)] if self.team else []), device=self.device)
        never = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        cost, success = (None if lacks else zeros for lacks, zeros in zip(self._lacks, (reward, never), strict=True))
        extras = self.idle_extras(state)
        missing = {name: like for name, like in self._extras_like.items() if name not in extras}
        return Outcome(reward, never, cost, success, extras | tree_map(torch.zeros_like, missing))

    def _read_outcome(self) -> None:
        """Find which optional fields a step has, so that `reset` can give them too. `transition` changes nothing."""
        space, legal = self.action_space, self.legal_actions(self.state)
        if self.team:
            members = zip(self.team.names, self.team.action_spaces, strict=True)
            action = self.team.encode_actions({name: _any_action(own) for name, own in members})
        else:
            action = _any_action(space)
        actions = torch.tensor(np.asarray(action), dtype=layout(space).torch_dtype, device=self.device)
        actions = actions.expand(self._action_shape).contiguous()
        if legal is not None and isinstance(space, spaces.Discrete):
            actions = legal.byte().argmax(-1) + int(space.start)
        state = tree_map(torch.clone, self.state)
        outcome = self.transition(state, self._checked(actions, None), self._clock["key"])[1]
        self._lacks, self._extras_like = (outcome.cost is None, outcome.success is None), outcome.extras

    def _completed(self, outcome: Outcome, state: Tensors) -> Outcome:
        idle = self._idle(state)
        for name in ("cost", "success"):
            if getattr(outcome, name) is None:
                setattr(outcome, name, getattr(idle, name))
            elif getattr(idle, name) is None:
                raise EnvError(f"{type(self).__name__} gives a {name} only in some steps; give zeros in the others")
        return outcome

    def _view(self, state: Tensors, outcome: Outcome, truncated: Tensor) -> Step:
        return Step(
            self.observe(state),
            outcome.reward,
            outcome.terminated,
            truncated,
            cost=outcome.cost,
            success=outcome.success,
            action_mask=self.legal_actions(state),
            state=self.global_state(state),
            alive=self.living_agents(state),
            extras=outcome.extras,
        )

    def _check_rows(self, **arguments: Tensor | int | None) -> None:
        for name, rows in arguments.items():
            if isinstance(rows, Tensor) and rows.shape != (self.num_envs,):
                raise InputError(f"{name} has shape {tuple(rows.shape)}, and should have ({self.num_envs},)")

    def _read_action_space(self) -> None:
        # Kept as plain numbers, because `torch.compile` can't trace a Gymnasium space.
        space = self.action_space
        self._action_shape = (self.num_envs, *([len(self.team)] if self.team else []), *layout(space).shape)
        self._action_range: range | None = None
        if isinstance(space, spaces.Discrete) and not self.team:
            self._action_range = range(int(space.start), int(space.start + space.n))

    def _checked(self, actions: Tensor, active: Tensor | None) -> Tensor:
        if active is not None:
            self._check_rows(active=active)
        if actions.shape != self._action_shape:
            raise InputError(f"actions have shape {tuple(actions.shape)}, and should have {self._action_shape}")
        if self._action_range is None:
            return actions.float() if actions.is_floating_point() else actions
        if actions.is_floating_point():
            raise InputError(f"discrete actions must be integers, and are {actions.dtype}")
        if active is not None:
            actions = torch.where(active, actions, self._action_range.start)
        actions = actions.long()
        if not on_host(actions):
            return self._replace_illegal(actions, actions.clamp(self._action_range.start, self._action_range.stop - 1))
        for value in _extremes(actions.numpy()):
            if value not in self._action_range:
                raise InputError(f"action {value} is outside {self.action_space}")
        return actions

    def _replace_illegal(self, actions: Tensor, legal: Tensor) -> Tensor:
        """Off the host, note where the two differ and go on with `legal`: a bad index would end the CUDA context."""
        self.illegal |= (actions != legal).reshape(self.num_envs, -1).any(1)
        return legal


def _readable(tensor: Tensor) -> bool:
    return not (capturing() or tensor.is_meta)


def _any_action(space: Space) -> Any:
    space = copy.deepcopy(space)
    space.seed(0)
    return space.sample()


def _owned(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@njit()
def _extremes(values: NDArray[np.int64]) -> tuple[int, int]:
    return values.min(), values.max()


def _merge_outcomes(active: Tensor, taken: Outcome, idle: Outcome) -> Outcome:
    def merge(a: Tensor | None, b: Tensor | None) -> Tensor | None:
        return None if a is None or b is None else where_rows(active, a, b)

    return Outcome(
        where_rows(active, taken.reward, idle.reward),
        taken.terminated & active,
        merge(taken.cost, idle.cost),
        merge(taken.success, idle.success),
        where_rows(active, taken.extras, idle.extras),
    )

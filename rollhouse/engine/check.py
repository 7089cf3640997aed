"""`check`: test a batched env against the contract.

One seeded run of random actions is recorded. Every other way of driving the env must reproduce it.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollhouse.engine.capture import captured
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.execution import Execution, executing
from rollhouse.engine.infos import LATE_FIELDS
from rollhouse.engine.spaces import as_dict, check_action_space, from_dict, layout, leaves, sampling_mask
from rollhouse.engine.tensors import tree_map
from rollhouse.engine.validation import StepValidator
from rollhouse.errors import CaptureError, EnvError, InputError

_SEED = 7
_MIN_STEPS = 8
_OBSERVED = ("obs", "action_mask", "state", "alive")
_FINAL = ("final_obs", "final_state")
_OUTCOME = ("reward", "terminated", "truncated", "cost", "success", "extras")


def check(env: BatchedEnv, max_steps: int = 1000) -> None:
    """Raise `EnvError`, naming the fault, if `env` breaks the contract. This resets and steps the env.

    Give it 2 to 8 envs. It plays until each has ended an episode, or for `max_steps`, and warns if none ended.
    """
    if not isinstance(env, BatchedEnv):
        raise InputError(f"expected a batched env, as rollhouse.make gives, and got {type(env).__name__}")
    with _checking(env, "its attributes"):
        _check_attributes(env)
    settings, generators = (env.autoreset, env.keep_final), _global_generators()
    trial = _Trial(env, max(max_steps, _MIN_STEPS))
    checks: dict[str, Callable[[], None]] = {
        "reset and step": trial.record,
        "seeding": trial.check_seeding,
        "reset by mask": trial.check_masked_reset,
        "active subsets": trial.check_active_subsets,
        "autoreset and final_obs": trial.check_autoreset,
        "tasks": trial.check_tasks,
        "state_dict": trial.check_state_dict,
    }
    try:
        for topic, run in checks.items():
            env.autoreset = env.keep_final = True
            with _checking(env, topic):
                run()
                if _global_generators() != generators:
                    raise EnvError("it uses the global generator of torch or NumPy")
        if env.capturable:
            with _checking(env, "capturable=True, in a rehearsal of its CUDA graph"):
                trial.check_capture()
    finally:
        env.autoreset, env.keep_final = settings
    if not any(step.done.any() for step in trial.steps):
        warnings.warn(f"no episode ended in {max_steps} steps, so autoreset went unchecked", stacklevel=2)


class _Trial:
    def __init__(self, env: BatchedEnv, max_steps: int) -> None:
        self.env, self.max_steps, self.validate = env, max_steps, StepValidator(env)
        self.rows = torch.arange(env.num_envs, device=env.device)
        self.even = self.rows % 2 == 0
        self.actions: list[Tensor] = []
        self.steps: list[Step] = []
        self.spaces = [copy.deepcopy(space) for space in (env.team.action_spaces if env.team else [env.action_space])]
        for number, space in enumerate(self.spaces):
            space.seed(number)

    def record(self) -> None:
        self.first = step = self.reset(seed=_SEED)
        _require_idle("reset", step, self.rows >= 0)
        lengths, ended, limit = torch.zeros_like(self.rows), self.rows < 0, self.env.max_episode_steps
        while len(self.steps) < _MIN_STEPS or (not ended.all() and len(self.steps) < self.max_steps):
            self.actions.append(self.sample(step))
            self.steps.append(step := self.step(self.actions[-1]))
            lengths, ended = torch.where(step.done, 0, lengths + 1), ended | step.done
            if limit is not None and (lengths >= limit).any():
                raise EnvError(f"an episode goes on past max_episode_steps, which is {limit}")

    def check_seeding(self) -> None:
        _compare("a second reset with the same seed", self.reset(seed=_SEED), self.first, _OBSERVED)
        self.replay("a second run with the same seed and actions")
        _compare("a reset with seed + i given as a tensor", self.reset(seed=_SEED + self.rows), self.first, _OBSERVED)
        reversed_rows = self.reset(seed=_SEED + self.rows.flip(0))
        for name in _OBSERVED:
            value = getattr(reversed_rows, name)
            setattr(reversed_rows, name, None if value is None else tree_map(lambda rows: rows.flip(0), value))
        _compare("a seed given to another row", reversed_rows, self.first, _OBSERVED)
        self.reset(seed=_SEED)
        second = self.reset()
        self.reset(seed=_SEED)
        _compare("a reset with negative seeds, unlike None", self.reset(seed=-1 - self.rows), second, _OBSERVED)

    def check_masked_reset(self) -> None:
        self.reset(seed=_SEED)
        self.replay("a second run", stop=3)
        step = self.reset(seed=_SEED, mask=self.even)
        _compare("the rows of the mask, against a full reset", step, self.first, _OBSERVED, self.even)
        _compare("the rows outside the mask", step, self.steps[2], _OBSERVED, ~self.even)
        for offset in range(len(self.steps) - 3):
            even = self.even.view(-1, *[1] * (self.actions[0].dim() - 1))
            step = self.step(torch.where(even, self.actions[offset], self.actions[offset + 3]))
            _compare("later steps of the rows of the mask", step, self.steps[offset], _OBSERVED + _OUTCOME, self.even)
            _compare("later steps outside the mask", step, self.steps[offset + 3], _OBSERVED + _OUTCOME, ~self.even)

    def check_active_subsets(self) -> None:
        before = self.reset(seed=_SEED)
        for actions, expected in zip(self.actions, self.steps, strict=True):
            for active in (self.even, ~self.even):
                step = self.step(actions, active)
                _compare("the inactive rows", step, before, _OBSERVED, ~active)
                _require_idle("an inactive row", step, ~active)
                _compare("the active rows, against a full step", step, expected, _OBSERVED + _OUTCOME, active)
                before = step

    def check_autoreset(self) -> None:
        self.env.keep_final = False
        self.reset(seed=_SEED)
        self.replay("a run with keep_final off")
        # A final observation may depend on earlier games, as NetHack's does. Runs before and after show that.
        before, kept, after = self.endings(autoreset=False), self.endings(autoreset=True), self.endings(autoreset=False)
        unseeded = set()
        for earlier, step, later in zip(before, kept, after, strict=True):
            views, others = as_dict(earlier.obs), as_dict(later.obs)
            fixed = {key: view for key, view in views.items() if _close(view[step.done], others[key][step.done])}
            unseeded |= views.keys() - fixed.keys()
            earlier.final_obs, earlier.final_state = from_dict(fixed), earlier.state
            _compare("the final observation with autoreset off, against autoreset on", earlier, step, _FINAL, step.done)
        if unseeded:
            warnings.warn(f"the seed does not fix the final {sorted(unseeded)}: not checked", stacklevel=3)

    def endings(self, autoreset: bool) -> list[Step]:
        """Repeat the run, and return the steps at which some episode ended."""
        self.env.autoreset = self.env.keep_final = autoreset
        self.reset(seed=_SEED)
        what, endings = "a second run" if autoreset else "a run with autoreset off and resets by mask", []
        for actions, expected in zip(self.actions, self.steps, strict=True):
            _compare(what, step := self.step(actions), expected, _OUTCOME)
            if step.done.any():
                endings.append(step)
                step = step if autoreset else self.reset(mask=step.done)
            _compare(what, step, expected, _OBSERVED)
        return endings

    def check_tasks(self) -> None:
        if self.env.task_splits is not None:
            tasks = (-1 - self.rows) % len(self.env.task_splits)
            if not torch.equal(self.reset(task=tasks).extras["task"], tasks):
                raise EnvError("extras['task'] differs from the tasks that reset was asked for")

    def check_state_dict(self) -> None:
        self.reset(seed=_SEED)
        self.replay("a second run", stop=3)
        state = self.env.state_dict()
        if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
            raise EnvError("state_dict() must be a flat dict of tensors")
        saved = tree_map(torch.clone, state)
        self.replay("a run after state_dict()", start=3)
        self.reset(seed=_SEED + self.env.num_envs)
        for name, value in state.items():
            if not _close(value, saved[name]):
                raise EnvError(f"the entry {name!r} changes as the env goes on, so it is not a copy")
        restarted = self.env.load_state_dict(state)
        if restarted is None:
            self.replay("the run after load_state_dict()", start=3)
        else:
            self.validate(restarted)
            self.step(self.sample(restarted))

    def check_capture(self) -> None:
        with executing(Execution(rehearse=True)):
            step = captured(self.env.step, self.env.device)
            for _ in range(2):  # so that the first steps, too, are replayed
                self.env.reset(seed=_SEED)
                for actions, expected in zip(self.actions, self.steps, strict=True):
                    self.validate(result := step(actions))
                    _compare("the replayed step", result, expected, _OBSERVED + _OUTCOME)
                    if expected.done.any():
                        _compare("the replayed step", result, expected, _FINAL, expected.done)

    def reset(self, **arguments: Any) -> Step:
        step = self.env.reset(**arguments)
        self.validate(step)
        return _copy(step)

    def step(self, actions: Tensor, active: Tensor | None = None) -> Step:
        given = actions.clone()
        step = self.env.step(given) if active is None else self.env.step(given, active)
        self.validate(step)
        if not torch.equal(given, actions):
            raise EnvError("step writes to its actions")
        return _copy(step)

    def replay(self, what: str, start: int = 0, stop: int | None = None) -> None:
        for actions, expected in zip(self.actions[start:stop], self.steps[start:stop], strict=True):
            _compare(what, self.step(actions), expected, _OBSERVED + _OUTCOME)

    def sample(self, step: Step) -> Tensor:
        """Random legal actions."""
        team, rows = self.env.team, []
        masks = None if step.action_mask is None else step.action_mask.cpu().numpy()
        for row in range(self.env.num_envs):
            each = []
            for agent, space in enumerate(self.spaces):
                mask = None if masks is None else sampling_mask(space, masks[row, agent] if team else masks[row])
                each.append(space.sample(mask))
            rows.append(team.encode_actions(dict(zip(team.names, each, strict=True))) if team else each[0])
        return torch.from_numpy(np.array(rows, layout(self.env.action_space).dtype)).to(self.env.device)


@contextmanager
def _checking(env: BatchedEnv, topic: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        cause = str(error) if isinstance(error, EnvError | CaptureError) else f"{type(error).__name__}: {first_line}"
        raise EnvError(f"{type(env).__name__} fails the check of {topic}: {cause}") from error


def _check_attributes(env: BatchedEnv) -> None:
    for name in ("num_envs", "device", "observation_space", "action_space"):
        if not hasattr(env, name):
            raise EnvError(f"{name} is not set")
    if not isinstance(env.device, torch.device):
        raise EnvError(f"device is a {type(env.device).__name__}, not a torch.device")
    leaves(env.observation_space)
    check_action_space(env.action_space)
    if env.team and (env.observation_space, env.action_space) != (env.team.observation_space, env.team.action_space):
        raise EnvError("a team's spaces must be team.observation_space and team.action_space")


def _compare(what: str, step: Step, expected: Step, fields: Sequence[str], rows: Tensor | None = None) -> None:
    for name in fields:
        values, others = getattr(step, name), getattr(expected, name)
        if values is None or (others is None and name in LATE_FIELDS):
            continue
        for key, value in values.items() if isinstance(values, dict) else [(None, values)]:
            other = others if key is None else others[key]
            if not (_close(value, other) if rows is None else _close(value[rows], other[rows])):
                raise EnvError(f"{name}{'' if key is None else f'[{key!r}]'} differs in {what}")


def _close(first: Tensor, second: Tensor) -> bool:
    if first.is_floating_point() and first.shape == second.shape:
        return torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True)
    return torch.equal(first, second)


def _require_idle(what: str, step: Step, rows: Tensor) -> None:
    for name in ("reward", "cost", "terminated", "truncated"):
        if (value := getattr(step, name)) is not None and value[rows].any():
            raise EnvError(f"{name} must be zero for {what}")


def _copy(step: Step) -> Step:
    values = {name: getattr(step, name) for name in Step.__dataclass_fields__}
    return Step(**{name: tree_map(torch.clone, value) for name, value in values.items() if value is not None})


def _global_generators() -> tuple[bytes, bytes, int]:
    numpy_state: Any = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), numpy_state[1].tobytes(), numpy_state[2]

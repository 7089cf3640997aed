"""Whether a single `Step` has the shapes, dtypes and values that its env declares."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.infos import LATE_FIELDS, ReportsLate
from rollhouse.engine.spaces import ROOT, Space, as_dict, choice_count, layout, leaves, value_range
from rollhouse.engine.tensors import Obs
from rollhouse.errors import EnvError

_OPTIONAL = ("cost", "success", "action_mask", "state", "alive")


class StepValidator:
    """Raises `EnvError` for a step that breaks the contract, or that has other fields than the first one had."""

    def __init__(self, env: BatchedEnv) -> None:
        self._env = env
        self._rows: tuple[int, ...] = (env.num_envs,)
        self._agents = (env.num_envs, len(env.team)) if env.team else self._rows
        self._first_fields: dict[str, tuple[torch.Size, torch.dtype]] | None = None

    def __call__(self, step: Step) -> None:
        env = self._env
        if not isinstance(step, Step):
            raise EnvError(f"the env returned a {type(step).__name__}, not a Step")
        self._tensor("reward", step.reward, self._agents, torch.float32)
        self._tensor("terminated", step.terminated, self._rows, torch.bool)
        self._tensor("truncated", step.truncated, self._rows, torch.bool)
        if (step.terminated & step.truncated).any():
            raise EnvError("a row is both terminated and truncated")
        if step.cost is not None:
            self._tensor("cost", step.cost, self._agents, torch.float32)
        if step.success is not None:
            self._tensor("success", step.success, self._rows, torch.bool)
        if (step.alive is None) != (env.team is None):
            raise EnvError("alive must be given if the env has a team, and only then")
        if (step.state is None) != (env.state_space is None):
            raise EnvError("state must be given if the env has a state_space, and only then")
        if step.alive is not None:
            self._tensor("alive", step.alive, self._agents, torch.bool)
        self._values("obs", step.obs, env.observation_space, self._agents, step.alive)
        if step.state is not None and env.state_space is not None:
            self._values("state", step.state, env.state_space, self._rows, None)
        if step.action_mask is not None:
            self._action_mask(step, step.action_mask)
        self._extras(step)
        if env.autoreset and env.keep_final and step.done.any():
            self._final_view(step)
        self._same_fields(step)

    def _tensor(self, name: str, value: object, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if not isinstance(value, Tensor):
            raise EnvError(f"{name} is {'missing' if value is None else f'a {type(value).__name__}, not a tensor'}")
        if value.shape != shape:
            raise EnvError(f"{name} has shape {tuple(value.shape)}, and should have {shape}")
        if value.dtype != dtype:
            raise EnvError(f"{name} has dtype {value.dtype}, and should have {dtype}")
        if value.device.type != self._env.device.type:
            raise EnvError(f"{name} is on {value.device}, and the env on {self._env.device}")
        if value.is_floating_point() and not value.isfinite().all():
            raise EnvError(f"{name} holds NaN or infinity")

    def _values(self, name: str, value: Obs | None, space: Space, batch: tuple[int, ...], rows: Tensor | None) -> None:
        """Check `value` against `space`. Only the entries of `rows` (default: all) must lie within its bounds."""
        if value is None:
            raise EnvError(f"{name} is missing")
        parts, tensors = leaves(space), as_dict(value)
        if tensors.keys() != parts.keys():
            wanted = "be one tensor" if ROOT in parts else f"be a dict with the keys {list(parts)}"
            raise EnvError(f"{name} should {wanted}" + (f", and has {list(value)}" if isinstance(value, dict) else ""))
        for key, leaf in parts.items():
            label, tensor = f"{name}[{key!r}]" if key else name, tensors[key]
            self._tensor(label, tensor, (*batch, *layout(leaf).shape), layout(leaf).torch_dtype)
            if not _within(tensor if rows is None else tensor[rows], leaf):
                raise EnvError(f"{label} has values outside {leaf}")

    def _action_mask(self, step: Step, mask: Tensor) -> None:
        env = self._env
        counts = [choice_count(space) for space in (env.team.action_spaces if env.team else [env.action_space])]
        if not max(counts):
            raise EnvError("an action_mask needs a Discrete, MultiDiscrete or MultiBinary action space")
        self._tensor("action_mask", mask, (*self._agents, max(counts)), torch.bool)
        stuck = ~mask.any(-1)
        if step.alive is not None:
            stuck = (stuck & step.alive & (torch.tensor(counts, device=mask.device) > 0)).any(-1)
        if (stuck if env.autoreset else stuck & ~step.done).any():
            raise EnvError("action_mask leaves a running env no legal action")

    def _extras(self, step: Step) -> None:
        for name, value in step.extras.items():
            if not isinstance(value, Tensor) or value.shape[:1] != self._rows:
                raise EnvError(f"extras[{name!r}] should be a tensor with a row for each env")
        if (splits := self._env.task_splits) is not None:
            self._tensor("extras['task']", step.extras.get("task"), self._rows, torch.int64)
            if not _within(step.extras["task"], spaces.Discrete(len(splits))):
                raise EnvError("extras['task'] does not index task_splits")

    def _final_view(self, step: Step) -> None:
        env, rows = self._env, step.done
        if env.state_space is not None:
            self._values("final_state", step.final_state, env.state_space, self._rows, rows)
        if env.team:
            self._tensor("final_alive", step.final_alive, self._agents, torch.bool)
            assert step.final_alive is not None
            rows = rows[:, None] & step.final_alive
        self._values("final_obs", step.final_obs, env.observation_space, self._agents, rows)

    def _same_fields(self, step: Step) -> None:
        late = LATE_FIELDS if isinstance(self._env.unwrapped, ReportsLate) else ()
        values = {name: getattr(step, name) for name in _OPTIONAL if name not in late}
        values |= {f"extras[{name!r}]": value for name, value in step.extras.items()}
        fields = {name: (value.shape, value.dtype) for name, value in values.items() if isinstance(value, Tensor)}
        if self._first_fields is None:
            self._first_fields = fields
        for name in sorted(fields.keys() | self._first_fields.keys()):
            if name not in fields or name not in self._first_fields:
                raise EnvError(f"{name} is in some steps and not in others; it must be in all, reset included, or none")
            if fields[name] != self._first_fields[name]:
                raise EnvError(f"{name} changes its shape or dtype between steps")


def _within(tensor: Tensor, leaf: Space) -> bool:
    values = tensor.detach().cpu().numpy()
    if isinstance(leaf, spaces.Text):
        rows = values.reshape(-1, values.shape[-1])
        return all(row.tobytes().decode(errors="replace").encode() == row.tobytes() for row in rows)
    if isinstance(leaf, spaces.Box):
        with np.errstate(over="ignore"):
            low, high = (
                bound.astype(np.float32) if values.dtype.kind == "f" else bound for bound in (leaf.low, leaf.high)
            )
    else:
        low, high = value_range(leaf)
    return bool(((low <= values) & (values <= high)).all())

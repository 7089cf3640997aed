"""The contracts for what acts (`Policy`), what learns (`Agent`) and what sees for them (`Encoder`)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.spaces import ACTION_SPACES, Space
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, prefixed, section, where_rows
from rollhouse.errors import InputError
from rollhouse.runs.config import Config as BaseConfig
from rollhouse.runs.report.content import Exhibit


@dataclass(slots=True)
class Decision:
    action: Tensor  # as the env takes it
    memory: Tensors = field(default_factory=dict)  # `[N, ...]` each, handed back at the next step
    record: Tensors = field(default_factory=dict)  # `[N, ...]` each, kept in the rollout


@dataclass(slots=True)
class Rollout:
    """T steps of N envs. The tensors are valid until the next rollout.

    `fields` holds, as `[T, N, ...]`, what the agent recorded, and `reward`, `terminated`, `truncated`, `elapsed`
    (the steps that the episode had taken before) and, where the env has them, `cost`, `success`, `action_mask`
    and `alive`. The last two are as the action faced them.
    """

    fields: Tensors
    first_memory: Tensors
    last_memory: Tensors
    last_step: Step

    def __getitem__(self, name: str) -> Tensor:
        return self.fields[name]


class Encoder(Protocol):
    """Turns uint8 images `[B, H, W, C]` into features `[B, output_size]`."""

    output_size: int

    def __call__(self, images: Tensor, /) -> Tensor: ...


class TextEncoder(Protocol):
    """Turns padded UTF-8 `[B, C]` into token vectors `[B, W, output_size]`, and a mask `[B, W]` of the real ones."""

    output_size: int

    def __call__(self, text: Tensor, /) -> tuple[Tensor, Tensor]: ...

    def clear_cache(self) -> None: ...


class Policy(nn.Module, ABC):
    """Acts on a batch. All that it needs for that, normalisers included, is in its `state_dict`."""

    # Whether `act` keeps fixed shapes and reads nothing back to the host, so that it can be captured on CUDA.
    capturable: bool = True

    @abstractmethod
    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        """Choose an action for each row of `step.obs`, drawing from that row's `key` unless `greedy`."""

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        """The memory at the start of an episode."""
        return {}

    def forget(self, memory: Tensors, rows: Tensor) -> Tensors:
        """`memory` with the rows whose episode has ended set back to the start."""
        return where_rows(rows, self.initial_memory(len(rows), rows.device), memory)

    def drop_caches(self, memory: Tensors) -> Tensors:
        """Called before each rollout, since the weights have changed: `memory` without what can be worked out again."""
        return memory


class Agent(ABC):
    """A learner. The driver alternates `rollout_steps` calls of `act` with one `update`.

    Checkpoints hold the policy, and each attribute that is a tensor or has a `state_dict`, as optimisers do.
    """

    Config: ClassVar[type[BaseConfig]] = BaseConfig
    action_spaces: ClassVar[tuple[type[Space], ...]] = ACTION_SPACES
    supports_teams: ClassVar[bool] = False
    # Set only if `update` averages gradients and statistics over `distributed`'s processes.
    supports_data_parallel: ClassVar[bool] = False
    # An agent that learns from stored data sets this to False. It then gets empty rollouts, and the env only evaluates.
    needs_rollouts: bool = True

    def __init__(self, config: Any, policy: Any, env: BatchedEnv) -> None:
        self.config, self.policy, self.env = config, policy, env

    @classmethod
    @abstractmethod
    def build_policy(cls, config: Any, spec: EnvSpec) -> Policy:
        """An untrained policy. Loading a run calls this alone, with no env."""

    @classmethod
    def check_spec(cls, spec: EnvSpec) -> None:
        """Refuse an env that the agent can't learn in, before training starts."""
        if spec.team and not cls.supports_teams:
            raise InputError(f"{cls.__name__} trains one agent, and the env has a team of {len(spec.team)}")
        for space in spec.team.action_spaces if spec.team else [spec.action_space]:
            if not isinstance(space, cls.action_spaces):
                supported = " or ".join(kind.__name__ for kind in cls.action_spaces)
                raise InputError(f"{cls.__name__} takes {supported} actions, and the env has {type(space).__name__}")

    @classmethod
    def exhibits(cls, run: Path, policy: Any, env: BatchedEnv) -> list[Exhibit]:
        """What the report shows of a run beyond its scores and curves. `env` is a small batch, not yet reset."""
        return []

    def begin(self, step: Step) -> None:  # noqa: B027
        """See the env's first step, before a run is created. It shows which optional fields the env has."""

    def act(self, step: Step, memory: Tensors, key: Tensor) -> Decision:
        """Act while training. Runs without gradients, and must read no tensor's value if it is to be captured."""
        return self.policy.act(step, memory, key, greedy=False)

    def observe(self, step: Step, decision: Decision) -> Tensors:
        """Further fields for the rollout, from the step that `decision` led to. The rules of `act` apply."""
        return {}

    @abstractmethod
    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        """Learn from `rollout`, which began after `steps` env steps, and return scalars to log."""

    def rank(self, summary: dict[str, Any]) -> list[float]:
        """How good an evaluation is. The checkpoint whose list compares highest is kept as the best."""
        return [summary.get("success_rate", 0.0), summary["return_mean"]]

    def state_dict(self) -> Tensors:
        """All that training needs to continue, apart from the policy."""
        state = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        for name, part in self._stateful_parts().items():
            is_optimizer = isinstance(part, torch.optim.Optimizer)
            state |= prefixed(name, _optimizer_state(part) if is_optimizer else part.state_dict())
        return state

    def load_state_dict(self, state: Tensors) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                value.detach().copy_(state[name])
        for name, part in self._stateful_parts().items():
            if isinstance(part, torch.optim.Optimizer):
                _load_optimizer_state(part, section(name, state))
            else:
                part.load_state_dict(section(name, state))

    def _stateful_parts(self) -> dict[str, Any]:
        parts = vars(self).items()
        return {name: part for name, part in parts if name not in ("policy", "env") and hasattr(part, "state_dict")}


def _optimizer_state(optimizer: torch.optim.Optimizer) -> Tensors:
    slots = optimizer.state_dict()["state"].items()
    return {f"{index}.{name}": torch.as_tensor(v) for index, slot in slots for name, v in slot.items() if v is not None}


def _load_optimizer_state(optimizer: torch.optim.Optimizer, state: Tensors) -> None:
    indices = {key.partition(".")[0] for key in state}
    slots = {int(index): section(index, state) for index in indices}
    optimizer.load_state_dict({"state": slots, "param_groups": optimizer.state_dict()["param_groups"]})

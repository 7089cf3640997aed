"""What a kind of outside env has to offer, and the arrays that a batch of them fills."""

import math
import mmap
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rollhouse.engine.spaces import Arrays, Codec, Layout, Space, choice_count, layout
from rollhouse.engine.team import Team
from rollhouse.llm_bridges.captions import CAPTION, CAPTION_BYTES

LARGEST = float(np.finfo(np.float32).max)
_CACHE_LINE = 64
_BOOL, _FLOAT, _INT = np.dtype(np.bool_), np.dtype(np.float32), np.dtype(np.int64)


@dataclass
class Profile:
    observation_space: Space
    action_space: Space
    team: Team | None = None
    state_space: Space | None = None
    has_cost: bool = False
    has_success: bool = False
    has_mask: bool = False
    has_expert: bool = False
    has_caption: bool = False
    extras: list[str] = field(default_factory=list)
    max_episode_steps: int | None = None
    render_modes: tuple[str, ...] = ()
    render_fps: int = 30
    seconds_per_step: float = 0.0
    first_obs: Arrays = field(default_factory=dict)  # what the probe's seed gave

    def layouts(self) -> dict[str, Layout]:
        """One env's row of each array. Most are named after the field of `Step` that they become."""
        agents = (len(self.team),) if self.team else ()
        action_shape, action_dtype = layout(self.action_space)
        view = {
            f"obs/{key}": Layout(agents + shape, dtype)
            for key, (shape, dtype) in Codec(self.observation_space).layouts.items()
        }
        if self.state_space is not None:
            view["state"] = layout(self.state_space)
        rows = view | {f"final_{name}": row for name, row in view.items()}
        rows |= dict.fromkeys(["actions", "expert"], Layout(agents + action_shape, action_dtype))
        rows |= dict.fromkeys(["terminated", "truncated", "chosen", "ended"], Layout((), _BOOL))
        rows |= dict.fromkeys(["seed", "cursor"], Layout((), _INT))
        numbers = ["reward", *(["cost"] if self.has_cost else []), *(f"extras/{key}" for key in self.extras)]
        rows |= dict.fromkeys(numbers, Layout(agents, _FLOAT))
        if self.has_success:
            rows["success"] = Layout((), _BOOL)
        if self.has_caption:
            rows[f"extras/{CAPTION}"] = Layout((CAPTION_BYTES,), np.dtype(np.uint8))
        if self.has_mask:
            widest = max(map(choice_count, self.team.action_spaces if self.team else [self.action_space]))
            rows["action_mask"] = Layout((*agents, widest), _BOOL)
        if self.team:
            rows |= dict.fromkeys(["alive", "final_alive"], Layout(agents, _BOOL))
        return rows

    def action_range(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """`value_range` for one env's actions. A team's padding may hold anything finite."""
        if self.team is None:
            return value_range(self.action_space)
        shape = (len(self.team), *layout(self.action_space).shape)
        low, high = (np.full(shape, bound).reshape(len(self.team), -1) for bound in (-LARGEST, LARGEST))
        for agent, space in enumerate(self.team.action_spaces):
            own_low, own_high = value_range(space)
            low[agent, : own_low.size], high[agent, : own_high.size] = own_low.ravel(), own_high.ravel()
        return low.reshape(shape), high.reshape(shape)

    def size(self, num_envs: int) -> int:
        """The bytes that `arrays` needs."""
        return sum(_padded_size(row, num_envs) for row in self.layouts().values())

    def arrays(self, num_envs: int, file: int | None = None) -> Arrays:
        """Zeroed arrays of our own, or views of the file that a batch shares with its workers."""
        if file is None:
            return {name: np.zeros((num_envs, *shape), dtype) for name, (shape, dtype) in self.layouts().items()}
        memory, arrays, offset = mmap.mmap(file, self.size(num_envs)), {}, 0
        for name, row in self.layouts().items():
            arrays[name] = np.ndarray((num_envs, *row.shape), row.dtype, memory, offset)
            offset += _padded_size(row, num_envs)
        return arrays


def value_range(space: Space) -> tuple[NDArray[Any], NDArray[Any]]:
    """The least and greatest values that we accept. For a Box that is any finite one, as many envs overstep theirs."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return np.asarray(space.start), np.asarray(space.start + count - 1)
    low, high = (0, 1) if isinstance(space, spaces.MultiBinary) else (-LARGEST, LARGEST)
    return np.full(space.shape or (), low), np.full(space.shape or (), high)


def group(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """The entries named `prefix/key`, by key."""
    return {name[len(prefix) + 1 :]: array for name, array in arrays.items() if name.startswith(f"{prefix}/")}


def _padded_size(row: Layout, num_envs: int) -> int:
    return math.ceil(num_envs * math.prod(row.shape) * row.dtype.itemsize / _CACHE_LINE) * _CACHE_LINE

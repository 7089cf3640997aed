"""The spaces and optional fields of an outside env, and the memory layout of a batch of them."""

import math
import mmap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollhouse.engine.infos import LATE_FIELDS
from rollhouse.engine.measures import Measure
from rollhouse.engine.spaces import Arrays, Codec, Layout, Space, choice_count, layout, value_range
from rollhouse.engine.team import Team
from rollhouse.envs.external.attributes import MaskAttribute
from rollhouse.envs.external.values import FLOAT32_MAX
from rollhouse.llm_bridges.captions import CAPTION, CAPTION_BYTES

# The columns of `arrays["reported"]`, where each env flags the optional fields that it has given so far.
BAD_COST = "bad cost"
REPORTS = (*LATE_FIELDS, BAD_COST)
MEMORY = "memory"  #  the key of the byte buffer that all of a batch's arrays view
_CONTROLS = ("actions", "expert", "chosen", "ended", "seed", "cursor", "reported", "needs_cost")  # in no `Step`
MOST_WATCHED = 16  # keys of `info` that are measured
_CACHE_LINE = 64
_BOOL, _FLOAT, _INT = np.dtype(np.bool_), np.dtype(np.float32), np.dtype(np.int64)


class Region(NamedTuple):
    """The byte range of one array in a batch's buffer."""

    start: int
    stop: int
    layout: Layout


@dataclass
class Profile:
    """What an env declares, and what a trial episode showed of it."""

    observation_space: Space
    action_space: Space
    team: Team | None = None
    state_space: Space | None = None
    reported: set[str] = field(default_factory=set)  # those of `LATE_FIELDS` that the trial episode had
    bad_cost: str = ""  # what was wrong with a cost in it
    may_have_cost: bool = True
    mask_attribute: MaskAttribute | None = None
    action_names: tuple[str, ...] = ()
    has_expert: bool = False
    has_caption: bool = False
    is_exclusive: bool = False  # each env needs a process of its own, and is slow to start
    extras: list[str] = field(default_factory=list)
    measures: tuple[Measure, ...] = ()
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
        flags = "terminated", "truncated", "success", "chosen", "ended", "needs_cost"
        rows |= dict.fromkeys(flags, Layout((), _BOOL))
        rows |= dict.fromkeys(["seed", "cursor"], Layout((), _INT))
        rows |= dict.fromkeys(["reward", "cost", *(f"extras/{key}" for key in self.extras)], Layout(agents, _FLOAT))
        rows |= {"score": Layout((), _FLOAT), "reported": Layout((len(REPORTS),), _BOOL)}
        rows["watched"] = Layout((*agents, MOST_WATCHED), _FLOAT)
        if self.has_caption:
            rows[f"extras/{CAPTION}"] = Layout((CAPTION_BYTES,), np.dtype(np.uint8))
        if widest := max(map(choice_count, self.team.action_spaces if self.team else [self.action_space])):
            rows["action_mask"] = Layout((*agents, widest), _BOOL)
        if self.team:
            rows |= dict.fromkeys(["alive", "final_alive"], Layout(agents, _BOOL))
        return rows

    def action_range(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """`value_range` for one env's actions. A team's padding may hold anything finite."""
        if self.team is None:
            return value_range(self.action_space)
        shape = (len(self.team), *layout(self.action_space).shape)
        low, high = (np.full(shape, bound).reshape(len(self.team), -1) for bound in (-FLOAT32_MAX, FLOAT32_MAX))
        for agent, space in enumerate(self.team.action_spaces):
            own_low, own_high = value_range(space)
            low[agent, : own_low.size], high[agent, : own_high.size] = own_low.ravel(), own_high.ravel()
        return low.reshape(shape), high.reshape(shape)

    def regions(self, num_envs: int) -> dict[str, Region]:
        """The fields of every step come first and the `final_` ones next, so that one copy moves a step."""
        regions, start, rows = {}, 0, self.layouts()
        for name in sorted(rows, key=lambda name: (name in _CONTROLS, name.startswith("final_"))):
            shape, dtype = (num_envs, *rows[name].shape), rows[name].dtype
            regions[name] = Region(start, start + math.prod(shape) * dtype.itemsize, Layout(shape, dtype))
            start = math.ceil(regions[name].stop / _CACHE_LINE) * _CACHE_LINE
        return regions

    def step_regions(self, num_envs: int) -> dict[str, Region]:
        return {name: region for name, region in self.regions(num_envs).items() if name not in _CONTROLS}

    def size(self, num_envs: int) -> int:
        """The bytes that `arrays` needs."""
        return max(region.stop for region in self.regions(num_envs).values())

    def arrays(self, num_envs: int, file: int | None = None) -> Arrays:
        """Views of zeroed memory of our own, or of the file that a batch shares with its workers."""
        size = self.size(num_envs)
        memory = np.zeros(size, np.uint8) if file is None else np.frombuffer(mmap.mmap(file, size), np.uint8)
        regions = self.regions(num_envs).items()
        return {name: np.ndarray(*layout, memory, start) for name, (start, _, layout) in regions} | {MEMORY: memory}


def group(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """The entries named `prefix/key`, by key."""
    return {name[len(prefix) + 1 :]: array for name, array in arrays.items() if name.startswith(f"{prefix}/")}

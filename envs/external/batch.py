"""A batch of outside envs behind the `BatchedEnv` contract."""

import warnings
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.infos import LATE_FIELDS
from rollhouse.engine.random import derive_seed
from rollhouse.engine.spaces import from_dict
from rollhouse.engine.tensors import Tensors, section
from rollhouse.envs.external.builder import EnvBuilder
from rollhouse.envs.external.failures import EnvLostError
from rollhouse.envs.external.placement import start_runner
from rollhouse.envs.external.profile import BAD_COST, MEMORY, MOST_WATCHED, REPORTS, group
from rollhouse.envs.external.transfer import Transfer
from rollhouse.errors import InputError

# Many simulators hand their seed to a generator that takes 32 bits.
_SEED_RANGE = 2**32


class OutsideEnv(BatchedEnv):
    """Simulators can't restore an episode, so `load_state_dict` starts new ones, seeded from the saved state."""

    def __init__(
        self,
        builder: EnvBuilder,
        num_envs: int,
        device: torch.device,
        seed: int,
        workers: int | None,
        timeout: float,
        at_most: bool = False,
    ) -> None:
        if device.type == "meta":
            raise InputError(f"{builder.name} is an outside env, which can't run on the meta device")
        self.num_envs, self.device, self.name = num_envs, device, builder.name
        self._seeds, self._steps, self._started = self._per_env_seeds(seed), 0, False
        self._probe_seed = first = int(self._seeds[0])
        self._runner, profile, self._arrays = start_runner(builder, num_envs, first, workers, timeout, at_most)
        self._close = weakref.finalize(self, self._runner.close)
        self.num_envs = num_envs = len(self._arrays["seed"])
        self._seeds = self._seeds[:num_envs]
        # Gymnasium's wrappers need a batch like this one, of other envs.
        self.builder = builder
        self.with_builder = partial(
            OutsideEnv, num_envs=num_envs, device=device, seed=seed, workers=workers, timeout=timeout
        )
        self.workers, self._profile = self._runner.workers, profile
        self.observation_space, self.action_space = profile.observation_space, profile.action_space
        self.state_space, self.team = profile.state_space, profile.team
        self.max_episode_steps, self.action_names = profile.max_episode_steps, profile.action_names or None
        self.render_modes, self.render_fps = profile.render_modes, profile.render_fps
        self._action_range = profile.action_range()
        regions = profile.step_regions(num_envs)
        self._transfer = Transfer(self._arrays[MEMORY], regions, device) if _is_remote(device) else None
        on_host = {name: torch.from_numpy(self._arrays[name]) for name in regions}
        self._tensors = self._transfer.tensors if self._transfer else on_host
        self._all_bytes = max(region.stop for region in regions.values())
        self._bytes_without_finals = min(region.start for name, region in regions.items() if name.startswith("final_"))
        self.reported: frozenset[str] = frozenset()
        self._report_flags, self._has_warned = self._arrays["reported"].tobytes(), False
        self.expect(*profile.reported)
        self._watched: list[str] = []
        self.episode_measures = [replace(measure, source=self.watch(measure.source)) for measure in profile.measures]

    def watch(self, key: str) -> str:
        """Have `extras` hold `info[key]`, or NaN where a step has none, under the name that is returned."""
        if key not in self._watched:
            if len(self._watched) == MOST_WATCHED:
                raise InputError(f"at most {MOST_WATCHED} keys of an env's info can be measured")
            self._tensors[f"extras/info/{key}"] = self._tensors["watched"][..., len(self._watched)]
            self._watched.append(key)
            self._run("watch", self._watched)
            self.expect()
        return f"info/{key}"

    def expect(self, *names: str) -> None:
        """Add these `LATE_FIELDS` to every step from now on, even if no env has reported them yet."""
        self.reported |= self._tensors.keys() & LATE_FIELDS.keys() & set(names)
        self._fields = _fields(self._tensors, self.reported)

    def require_cost(self) -> None:
        """Add a cost to every step if the env can have one, and make an unreadable cost an error."""
        if self._profile.bad_cost:
            raise InputError(f"{self.name} {self._profile.bad_cost}")
        if not self._profile.may_have_cost:
            return
        if "cost" not in self.reported:
            warnings.warn(f"{self.name} has reported no cost yet; it counts as 0 until it does", stacklevel=3)
        self._arrays["needs_cost"][:] = True
        self.expect("cost")

    def reset(
        self, *, seed: int | Tensor | None = None, mask: Tensor | None = None, task: Tensor | None = None
    ) -> Step:
        if task is not None:
            raise InputError(f"{self.name} has no task set to pick from")
        if mask is not None and not self._started:
            raise InputError("the first reset must cover every env, so it takes no mask")
        chosen = self._choose("mask", mask)
        if isinstance(seed, Tensor):
            given = self._rows("seed", seed).astype(np.int64)
            seeds = np.where(given < 0, -1, given % _SEED_RANGE)
        else:
            seeds = np.full(self.num_envs, -1) if seed is None else self._per_env_seeds(seed)
        self._seeds = np.where(chosen & (seeds >= 0), seeds, self._seeds)
        self._arrays["seed"][:] = seeds if self._started else self._seeds
        self._advance("reset", slow=not self._started)
        if not self._started and self._seeds[0] == self._probe_seed:
            self._check_seeding()
        self._started = True
        return self._step(with_final=False)

    def step(self, actions: Tensor, active: Tensor | None = None) -> Step:
        self._check_started("step")
        if self._transfer:
            actions, active = self._transfer.download(actions, active)
        chosen, target = self._choose("active", active), self._arrays["actions"]
        given = _to_numpy(actions)
        if given.shape != target.shape:
            raise InputError(f"actions have shape {given.shape}, and should have {target.shape}")
        if given.dtype.kind == "f" and target.dtype.kind != "f":
            raise InputError(f"discrete actions must be integers, and are {given.dtype}")
        self._check_actions(given, chosen)
        target[:] = given
        self._advance("step", self.autoreset)
        self._steps += 1
        return self._step(with_final=self.autoreset and self.keep_final)

    def state_dict(self) -> Tensors:
        reported = {f"reported.{name}": torch.tensor(True) for name in self.reported}
        return {"seeds": torch.tensor(self._seeds), "steps": torch.tensor(self._steps)} | reported

    def load_state_dict(self, state: Tensors) -> Step:
        self._steps = int(state["steps"])
        self.expect(*section("reported", state))
        seeds = [derive_seed(seed, "resume", self._steps) for seed in self._rows("seeds", state["seeds"]).tolist()]
        return self.reset(seed=torch.tensor(seeds))

    def expert_action(self, expert: str | None = None) -> Tensor:
        if not self._profile.has_expert:
            raise InputError(f"{self.name} has no expert: it lacks an expert_action method")
        self._check_started("expert_action")
        self._run("expert_action", expert)
        return torch.tensor(self._arrays["expert"], device=self.device)

    def render(self, index: int = 0, mode: str = "rgb_array") -> NDArray[np.uint8] | str:
        if mode not in self.render_modes:
            raise InputError(f"{self.name} has no render mode {mode!r}")
        if not 0 <= index < self.num_envs:
            raise InputError(f"there is no env {index}: the batch has {self.num_envs}")
        self._check_started("render")
        return next(picture for picture in self._run("render", int(index), mode, slow=True) if picture is not None)

    def call(self, index: int, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a method of one env, such as a goal env's `compute_reward`, wherever that env runs."""
        return next(found for found in self._run("call", int(index), name, arguments, keywords) if found)[0]

    def close(self) -> None:
        self._close()

    def _run(self, command: str, *arguments: Any, slow: bool = False) -> list[Any]:
        if not self._close.alive:
            raise InputError(f"this batch of {self.name} is closed")
        try:
            return self._runner.run(command, *arguments, slow=slow)
        except EnvLostError:
            self.close()
            raise

    def _advance(self, command: str, *arguments: Any, slow: bool = False) -> None:
        try:
            self._run(command, *arguments, slow=slow)
        except Exception:  #  some envs have stepped and others have not
            self.close()
            raise

    def _step(self, with_final: bool) -> Step:
        if self._arrays["reported"].tobytes() != self._report_flags:
            self._read_reports()
        if self._transfer:
            self._transfer.upload(self._all_bytes if with_final else self._bytes_without_finals)
        fields, finals = self._fields
        # Each step gets dicts of its own, since a consumer may add to them.
        fields = fields | finals if with_final else fields
        fields = {name: dict(value) if isinstance(value, dict) else value for name, value in fields.items()}
        return Step(**fields)

    def _read_reports(self) -> None:
        self._report_flags = self._arrays["reported"].tobytes()
        marked = {REPORTS[column] for column in self._arrays["reported"].nonzero()[1]}
        self.expect(*marked)
        if BAD_COST in marked and "cost" in self.reported and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"some costs of {self.name} are not one finite number, and count as 0", stacklevel=3)

    def _check_seeding(self) -> None:
        view = group("obs", self._arrays)
        if not all(np.array_equal(view[key][0], first) for key, first in self._profile.first_obs.items()):
            cause = f"two new envs began differently after reset(seed={self._probe_seed})"
            warnings.warn(f"{self.name} cannot be seeded: {cause}. Its runs will not repeat", stacklevel=3)

    def _per_env_seeds(self, seed: int) -> NDArray[np.int64]:
        if seed < 0:
            raise InputError(f"a seed must not be negative, and is {seed}")
        return (int(seed) % _SEED_RANGE + np.arange(self.num_envs)) % _SEED_RANGE

    def _rows(self, name: str, rows: Tensor) -> NDArray[Any]:
        array = _to_numpy(rows)
        if array.shape != (self.num_envs,):
            raise InputError(f"{name} has shape {array.shape}, and should have ({self.num_envs},)")
        return array

    def _choose(self, name: str, rows: Tensor | None) -> NDArray[np.bool_]:
        self._arrays["chosen"][:] = True if rows is None else self._rows(name, rows)
        return self._arrays["chosen"]

    def _check_started(self, method: str) -> None:
        if not self._started:
            raise InputError(f"call reset() before {method}()")

    def _check_actions(self, actions: NDArray[Any], chosen: NDArray[np.bool_]) -> None:
        valid = (actions >= self._action_range[0]) & (actions <= self._action_range[1])
        if valid.all():
            return
        valid[~chosen | self._arrays["ended"]] = True
        if self.team:
            valid[~self._arrays["alive"]] = True
        if not valid.all():
            place = np.argwhere(~valid)[0]
            space = self.team.action_spaces[place[1]] if self.team else self.action_space
            raise InputError(f"action {actions[tuple(place)]} for env {place[0]} is outside {space}")


def _is_remote(device: torch.device) -> bool:
    return device.type != "cpu"


def _to_numpy(tensor: Tensor) -> NDArray[Any]:
    try:
        return tensor.numpy()
    except (AttributeError, RuntimeError, TypeError):  # a list, or a tensor with a gradient or on a GPU
        return torch.as_tensor(tensor).numpy(force=True)


def _fields(tensors: Tensors, reported: frozenset[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `Step`: those that every step has, and those of an autoreset."""
    fields = {name: tensors[name] for name in ("reward", "terminated", "truncated")}
    return (
        {"obs": from_dict(group("obs", tensors)), "extras": group("extras", tensors), **fields}
        | {name: tensors.get(name) for name in ("state", "alive", *reported)},
        {"final_obs": from_dict(group("final_obs", tensors))}
        | {name: tensors.get(name) for name in ("final_state", "final_alive")},
    )

"""The loop over outside envs. A batch runs one shard itself, or gives one to each worker."""

import contextlib
from typing import Any

import numpy as np
from gymnasium import spaces

from rollhouse.engine.spaces import Arrays, leaves, value_range
from rollhouse.envs.external.adapters import Adapter, GymnasiumAdapter, PettingZooAdapter
from rollhouse.envs.external.atari import Atari
from rollhouse.envs.external.attributes import attribute
from rollhouse.envs.external.builder import EnvBuilder
from rollhouse.envs.external.failures import env_error, wrap_error, wrap_errors
from rollhouse.envs.external.graphics import render
from rollhouse.envs.external.profile import MEMORY, Profile
from rollhouse.envs.external.values import ContractError
from rollhouse.errors import InputError

_OUTCOMES = ("reward", "cost", "success", "terminated", "truncated", "final_alive", "extras/")
_FINITE = ("obs/", "final_obs/", "state", "final_state", "reward")


class Shard:
    """Runs the envs of `rows`. Inputs and results pass through `arrays`, where `chosen` marks the rows to act on.

    `cursor[rows.start]` holds the index of the running env, so that a watchdog can name one that hangs or dies.
    """

    def __init__(self, builder: EnvBuilder, profile: Profile, arrays: Arrays, rows: range) -> None:
        self.builder, self.profile, self.arrays, self.rows = builder, profile, arrays, rows
        self._adapters: list[Adapter] = []
        own = {name: array[rows.start : rows.stop] for name, array in arrays.items() if name != MEMORY}
        self._chosen, self._ended, self._cursor = own["chosen"], own["ended"], own["cursor"]
        self._outcomes = [array for name, array in own.items() if name.startswith(_OUTCOMES)]
        self._blank, self._watched = [own["score"]], own["watched"]  # NaN where a step has no value
        self._floats = {
            name: array for name, array in own.items() if name.startswith(_FINITE) and array.dtype.kind == "f"
        }
        self._discrete = [
            (own[f"{field}/{key}"], leaf, *value_range(leaf))
            for key, leaf in leaves(profile.observation_space).items()
            for field in ("final_obs", "obs")
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        ]
        self._finals = [
            (arrays[f"final_{name}"], array) for name, array in arrays.items() if name.startswith(("obs/", "state"))
        ]

    def build(self, first: Any = None) -> None:
        """Build the envs, except a `first` that exists."""
        for row in self.rows:
            self._cursor[0] = row
            with wrap_errors(self.builder, row, "construction", keep_input_errors=True):
                env = self.builder.build(row) if first is None or self._adapters else first
                if self._adapters and env is self._adapters[0].env:
                    raise InputError(f"{self.builder.name} must make a new env at each call")
                adapter = PettingZooAdapter if self.profile.team else GymnasiumAdapter
                self._adapters.append(adapter(env, self.profile, self.arrays, row, self.builder.max_episode_steps))

    def reset(self) -> None:
        self._clear_outcomes()
        for adapter in self._selected(self._chosen):
            self._cursor[0] = row = adapter.row
            seed = int(self.arrays["seed"][row])
            with wrap_errors(self.builder, row, "reset"):
                adapter.reset(None if seed < 0 else seed)
            self.arrays["ended"][row] = False
            self._keep_as_final(row)  # so that rows which have not ended yet hold a valid observation
        self._check_values()

    def step(self, autoreset: bool) -> None:
        self._clear_outcomes()
        stepping = self._selected(self._chosen & ~self._ended)
        for adapter in stepping if self.builder.has_threads else ():
            if isinstance(adapter.env, Atari):  # a wrapper around it may change the action
                adapter.env.send(self.arrays["actions"][adapter.row])
        for adapter in stepping:
            self._cursor[0] = row = adapter.row
            try:
                ended = adapter.step()
            except (Exception, SystemExit) as error:
                raise wrap_error(self.builder, row, "step", error) from error
            if ended and autoreset:
                self._keep_as_final(row)
                with wrap_errors(self.builder, row, "reset"):
                    adapter.reset(None)
            elif ended:
                self.arrays["ended"][row] = True
        self._check_values()

    def watch(self, keys: list[str]) -> None:
        self._blank[1:] = [self._watched]
        for adapter in self._adapters:
            adapter.watched = keys

    def expert_action(self, expert: str | None) -> None:
        for adapter in self._selected(~self._ended):
            self._cursor[0] = adapter.row
            with wrap_errors(self.builder, adapter.row, "expert_action", keep_input_errors=True):
                adapter.write_expert_action(expert)

    def render(self, row: int, mode: str) -> Any:
        if row not in self.rows:
            return None
        self._cursor[0] = row
        with wrap_errors(self.builder, row, "render"):
            picture = render(self._adapters[row - self.rows.start].env, mode)
            if not isinstance(picture, str if mode == "ansi" else np.ndarray):
                raise ContractError(f"drew nothing; make it with render_mode={mode!r}")
        return picture if isinstance(picture, str) else np.array(picture, np.uint8)

    def call(self, row: int, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any] | None:
        """The result in a list, since it may be None."""
        if row not in self.rows:
            return None
        self._cursor[0] = row
        if not callable(method := attribute(self._adapters[row - self.rows.start].env, name)):
            raise InputError(f"{self.builder.name} has no method {name!r}")
        with wrap_errors(self.builder, row, name):
            return [method(*arguments, **keywords)]

    def close(self) -> None:
        while self._adapters:
            adapter = self._adapters.pop()
            self._cursor[0] = adapter.row
            with contextlib.suppress(Exception):  # one env's failure must not keep the others open
                adapter.env.close()

    def _selected(self, chosen: Any) -> list[Adapter]:
        return [adapter for adapter, wanted in zip(self._adapters, chosen.tolist(), strict=True) if wanted]

    def _keep_as_final(self, row: int) -> None:
        for final, current in self._finals:
            final[row] = current[row]

    def _clear_outcomes(self) -> None:
        for array in self._outcomes:
            array.fill(0)
        for array in self._blank:
            array.fill(np.nan)

    def _check_values(self) -> None:
        for name, array in self._floats.items():
            finite = np.isfinite(array)
            if not finite.all():
                place = tuple(np.argwhere(~finite)[0])
                field, _, key = name.removeprefix("final_").partition("/")
                what = ("observation" if field == "obs" else field) + (f" under {key!r}" if key else "")
                value = "NaN" if np.isnan(array[place]) else "infinity"
                raise env_error(self.builder, self.rows[place[0]], f"returned {value} in its {what}")
        for array, leaf, low, high in self._discrete:
            outside = (array < low) | (array > high)
            if outside.any():
                place = tuple(np.argwhere(outside)[0])
                raise env_error(self.builder, self.rows[place[0]], f"observed {array[place]}, which is outside {leaf}")

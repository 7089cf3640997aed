"""A batched env as a Tianshou vector env, which never autoresets and steps any subset of its envs."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from tianshou.data import to_numpy
from tianshou.env import BaseVectorEnv

from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.spaces import Space
from rollhouse.envs.export.host import Export, HostBatch, Info, Seeds, check_exportable, copied, info_rows
from rollhouse.envs.text_as_bytes import TextAsBytes
from rollhouse.errors import InputError

Array = NDArray[Any]
Ids = int | list[int] | Array | None


class TianshouVectorEnv(Export, BaseVectorEnv):
    """The whole batch as a `BaseVectorEnv`."""

    # The base constructor builds a worker for each env, so it is not called.
    def __init__(self, env: BatchedEnv, render_mode: str | None = None) -> None:
        check_exportable(env, "Tianshou")
        if _has_tuple(env.observation_space):
            raise InputError("Tianshou does not take Tuple observations; use a Dict")
        env = TextAsBytes(env)
        self._host = HostBatch(env, render_mode=render_mode)
        self.env_num = self.wait_num = env.num_envs
        self.is_async = self.is_closed = False
        self._shared = {
            "metadata": self._host.metadata,
            "observation_space": copy.deepcopy(env.observation_space),
            "render_mode": render_mode,
            "spec": None,
        }
        # The collector samples random actions from these, each with its own generator.
        self._action_spaces = [copy.deepcopy(env.action_space) for _ in range(env.num_envs)]

    def reset(self, env_id: Ids = None, seed: Seeds = None, options: Info | None = None) -> tuple[Array, Array]:  # type: ignore[override]
        """Restart the envs of `env_id`. An int `seed` gives env i `seed + i`, and a list has one for every env."""
        rows = self._rows(env_id)
        mask = self._mask(rows) if self._host.started else None
        step = self._host.reset(seed, (options or {}).get("task"), mask)
        return self._observations(step, rows), self._infos(step, rows)

    def step(self, action: Any, id: Ids = None) -> tuple[Array, Array, Array, Array, Array]:
        rows, chosen = self._rows(id), np.asarray(to_numpy(action))
        if chosen.shape[:1] != (len(rows),):
            raise InputError(f"got actions of shape {chosen.shape} for {len(rows)} envs")
        actions = np.zeros((self.env_num, *chosen.shape[1:]), chosen.dtype)
        actions[rows] = chosen
        step = self._host.step(actions, self._mask(rows))
        reward, terminated, truncated = copied(step.reward, np.float64), copied(step.terminated), copied(step.truncated)
        return self._observations(step, rows), reward[rows], terminated[rows], truncated[rows], self._infos(step, rows)

    def seed(self, seed: int | list[int] | None = None) -> list[Any]:
        """Seed every env by resetting it, as Tianshou's own vector envs do."""
        self._host.reset(seed)
        seeds = seed if isinstance(seed, list) else [None if seed is None else seed + i for i in range(self.env_num)]
        for space, one in zip(self._action_spaces, seeds, strict=True):
            space.seed(None if one is None else int(one))
        return [[one] for one in seeds]

    def render(self, **kwargs: Any) -> list[Any]:
        return [self._host.render(row) for row in range(self.env_num)]

    def close(self) -> None:
        self.batch.close()
        self.is_closed = True

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        if key == "action_space":
            return [self._action_spaces[row] for row in self._rows(id)]
        return [self._shared[key] if key in self._shared else self._host.attribute(key)] * len(self._rows(id))

    def set_env_attr(self, key: str, value: Any, id: Ids = None) -> None:
        self._host.set_attribute(key, value, self._rows(id))

    def _rows(self, ids: Ids) -> list[int]:
        rows = list(range(self.env_num)) if ids is None else np.atleast_1d(ids).tolist()
        if len(set(rows)) < len(rows) or not all(0 <= row < self.env_num for row in rows):
            raise InputError(f"env ids must be distinct, from 0 to {self.env_num - 1}, and are {rows}")
        return rows

    def _mask(self, rows: list[int]) -> NDArray[np.bool_]:
        mask = np.zeros(self.env_num, bool)
        mask[rows] = True
        return mask

    def _observations(self, step: Step, rows: list[int]) -> Array:
        if isinstance(step.obs, dict):
            return np.array(self._host.each_observation(step.obs, rows), object)
        return self._host.observations(step.obs, rows)

    def _infos(self, step: Step, rows: list[int]) -> Array:
        return np.array([info | {"env_id": row} for row, info in zip(rows, info_rows(step, rows), strict=True)], object)


def _has_tuple(space: Space) -> bool:
    return any(map(_has_tuple, space.values())) if isinstance(space, spaces.Dict) else isinstance(space, spaces.Tuple)

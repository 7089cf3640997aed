"""habitat-lab's envs: made from a config, seeded, and read for success and time limits."""

import os
import random
from collections.abc import Sequence
from importlib import import_module
from typing import Any, ClassVar
from weakref import WeakSet

from rollhouse.engine.measures import Measure
from rollhouse.envs.external.attributes import innermost
from rollhouse.envs.external.habitat_imports import gpu_device_id, import_habitat_lab
from rollhouse.envs.external.old_gym import OldGym
from rollhouse.errors import InputError


def make_habitat(config: str, /, split: str | None = None, overrides: Sequence[str] = ()) -> Any:
    """The Gym env of a YAML file, or of one of habitat-lab's own configs, with Hydra's `overrides`."""
    if not isinstance(overrides, list | tuple) or not all(isinstance(each, str) for each in overrides):
        raise InputError(f'overrides must be a list of texts such as "habitat.seed=1", not {overrides!r}')
    habitat = import_habitat_lab()
    own = [f"habitat.simulator.habitat_sim_v0.gpu_device_id={gpu_device_id()}"]
    own += [] if split is None else [f"habitat.dataset.split={split}"]
    try:
        settings = habitat.get_config(os.path.expanduser(config), [*own, *overrides])
    except Exception as error:
        raise InputError(f"habitat-lab can't read {config}: {error}") from None
    try:
        return habitat.gym.make_gym_from_config(settings)
    except FileNotFoundError as error:
        raise InputError(f"{config} names a dataset that is missing: {error}") from None


def is_habitat(env: Any) -> bool:
    """Whether an env with the old Gym API is habitat-lab's."""
    return hasattr(innermost(env), "habitat_env")


class HabitatLab(OldGym):
    """A seed picks the episode, and the order of those that follow. Consecutive seeds play each episode once."""

    # A simulator draws from global generators, and takes the process's graphics context with it at each new scene.
    is_exclusive = True
    _open: ClassVar[WeakSet["HabitatLab"]] = WeakSet()

    def __init__(self, env: Any) -> None:
        if self._open:
            env.close()
            raise InputError("each habitat-lab env needs a process of its own, so don't set workers=0")
        super().__init__(env)
        self.metadata = {"render_modes": ["rgb_array"]}  # it draws, but declares no modes
        self._habitat, self._config = innermost(env).habitat_env, innermost(env).config
        self.max_episode_steps = self._config.environment.max_episode_steps
        self.episode_measures = [Measure("spl", is_rate=True)] * ("spl" in self._habitat.task.measurements.measures)
        episodes = getattr(self._habitat.episode_iterator, "episodes", ())
        self._episodes = sorted(episodes, key=lambda episode: (episode.scene_id, str(episode.episode_id)))
        random.Random(0).shuffle(self._episodes)  # so that a short evaluation samples all the scenes
        self._open.add(self)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and self._episodes:
            self.env.seed(seed)  # the iterator shuffles with Python's global generator
            order = {**self._config.environment.iterator_options, "shuffle": True, "cycle": True}
            iterator = import_module("habitat.core.dataset").EpisodeIterator
            self._habitat.episode_iterator = iterator([*self._episodes], **order | {"num_episode_sample": -1})
            self._habitat.current_episode = self._episodes[seed % len(self._episodes)]
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        task = self._config.task
        if "success" not in info and task.success_measure in info:
            info = {**info, "success": bool(info[task.success_measure])}
        out_of_time = self._habitat.episode_over and self._habitat.task.is_episode_active
        if out_of_time and not (task.end_on_success and info.get("success")):
            terminated, truncated = False, True
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        self._open.discard(self)
        super().close()

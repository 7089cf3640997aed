"""Safety-Gymnasium by its own ids. The parent only names an env; a worker imports the package and builds it."""

import re
from importlib import metadata, util
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rollhouse.envs.external.arguments import check_kwargs, parameters, unknown_argument
from rollhouse.errors import InputError, MissingExtraError, unknown_name, whole_number
from rollhouse.imports import install_command

VERSION = "1.0.0"
INSTALL = f"{install_command('safety')} && pip install --no-deps safety-gymnasium=={VERSION}"
_PACKAGES = ("safety_gymnasium", "mujoco", "xmltodict", "yaml")


def safety_spec(env_id: str) -> EnvSpec:
    """A spec for a Safety-Gymnasium id, made without importing the package."""
    for package in _PACKAGES:
        if util.find_spec(package) is None:
            raise MissingExtraError(f"{package} is not installed; for the safety extra, run: {INSTALL}")
    if (installed := metadata.version("safety-gymnasium")) != VERSION:
        raise MissingExtraError(f"safety-gymnasium {installed} is not supported; run: {INSTALL}")
    if not re.fullmatch(r"[\w-]+", env_id):
        raise unknown_name("Safety-Gymnasium env", env_id, ["SafetyPointGoal1-v0"])
    if re.search(r"Race\d", env_id):
        raise InputError(f"{env_id} can't run: safety-gymnasium {VERSION} is published without the Race tasks' assets")
    # The package registers each env twice. The twin differs only in where it puts the cost.
    return EnvSpec(env_id.replace("Gymnasium-", "-"), entry_point=cast(Any, make_safety_env))


def is_safety_spec(spec: EnvSpec) -> bool:
    """Whether `safety_spec` made this spec."""
    return cast(Any, spec.entry_point) is make_safety_env


def make_safety_env(env_id: str, max_episode_steps: int | None, resolution: int | None = None, **kwargs: Any) -> Any:
    """`resolution` is the side of a Vision env's frames. Other arguments go to the env, `config` key by key."""
    from rollhouse.envs.external.safety_patches import import_patched

    import_patched()
    specs = {name: spec for name, spec in gym.registry.items() if _is_playable(spec)}
    if env_id not in specs:
        raise unknown_name("Safety-Gymnasium env", env_id, specs)
    spec = specs[env_id]
    creator: Any = load_env_creator(str(spec.entry_point))
    known = parameters(creator)
    for name in kwargs.keys() - known.keys():
        raise unknown_argument(env_id, name, {**known, "resolution": None})
    check_kwargs(env_id, creator, spec.kwargs | kwargs)
    if "config" in spec.kwargs:
        kwargs["config"] = spec.kwargs["config"] | (kwargs.get("config") or {})
    if resolution is not None:
        if not kwargs.get("config", {}).get("observe_vision"):
            raise InputError(f"{env_id} has no frames, so it takes no resolution; use an id that ends in Vision-v0")
        kwargs["config"]["vision_env_conf.vision_size"] = (whole_number("resolution", resolution, 1),) * 2
    return SafetyEnv(creator(**spec.kwargs | kwargs), max_episode_steps or spec.max_episode_steps or 1000)


def _is_playable(spec: EnvSpec) -> bool:
    """Debug envs are steered by keyboard."""
    return str(spec.entry_point).startswith("safety_gymnasium.") and not re.search("Gymnasium-|Debug", spec.id)


class SafetyEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Applies the registered time limit, and draws without a planned render mode."""

    def __init__(self, env: gym.Env[Any, Any], max_episode_steps: int) -> None:
        super().__init__(env)
        self.max_episode_steps, self._elapsed = max_episode_steps, 0
        self._task: Any = getattr(env, "task", None)  # the Velocity envs are plain MuJoCo envs, and have none
        if self._task is not None:
            self._task.num_steps = max_episode_steps

    @property
    def render_mode(self) -> str | None:  # type: ignore[override]
        return self.env.render_mode if self._task is None else "rgb_array"

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._elapsed = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        self._elapsed += 1
        return (*result[:4], result[4] or self._elapsed >= self.max_episode_steps, result[5])

    def render(self) -> Any:
        if self._task is None:
            return self.env.render()
        builder: Any = self.env
        view = builder.render_parameters
        camera = view.camera_name or (None if view.camera_id is not None else "fixedfar")
        return self._task.render(view.width, view.height, "rgb_array", view.camera_id, camera, builder.cost)

"""Envs written for the old Gym API, as habitat-lab's are, in Gymnasium's form. Gym itself is never imported."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces

from rollhouse.engine.mask_forms import MASK_ATTRIBUTES
from rollhouse.engine.spaces import Space
from rollhouse.envs.external.arguments import parameters
from rollhouse.errors import InputError


class OldGym(gym.Env[Any, Any]):
    """Takes `seed()` and a four-value step, or Gym 0.26's `reset(seed=)` and five values."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = map(converted_space, (env.observation_space, env.action_space))
        metadata = getattr(env, "metadata", None) or {}
        self.metadata = {"render_modes": metadata.get("render_modes") or metadata.get("render.modes") or []}
        self.spec = getattr(env, "spec", None)
        if hasattr(env, "expert_action"):
            self.expert_action = env.expert_action
        if not hasattr(env, "seed") and "seed" not in parameters(env.reset):
            raise InputError(f"{type(env).__name__} cannot be seeded: it has neither seed() nor reset(seed=)")

    def __getattr__(self, name: str) -> Any:
        if name not in MASK_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is None:
            result = self.env.reset()
        elif hasattr(self.env, "seed"):
            self.env.seed(seed)
            result = self.env.reset()
        else:
            result = self.env.reset(seed=seed)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if has_info and isinstance(self.observation_space, spaces.Tuple):
            has_info = result not in self.observation_space
        return result if has_info else (result, {})

    def step(self, action: Any) -> Any:
        space = self.action_space
        # habitat-lab refuses an action beyond the bounds.
        result = self.env.step(action.clip(space.low, space.high) if isinstance(space, spaces.Box) else action)
        if len(result) != 4:
            return result
        obs, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated"))
        return obs, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        return self.env.render(mode=self.render_mode) if "mode" in parameters(self.env.render) else self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def converted_space(space: Any) -> Space:
    """One of Gym's spaces as Gymnasium's."""
    if isinstance(space, spaces.Space):
        return space
    kinds = [base.__name__ for base in type(space).__mro__]
    if "ActionSpace" in kinds:
        raise InputError("habitat-lab's ActionSpace is not supported; make the env with habitat.gym, which flattens it")
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.nvec.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Text" in kinds:
        return spaces.Text(space.max_length, min_length=space.min_length, charset=frozenset(space.character_set))
    if "Dict" in kinds:
        return spaces.Dict({name: converted_space(part) for name, part in space.spaces.items()})
    if "Tuple" in kinds:
        return spaces.Tuple([converted_space(part) for part in space.spaces])
    raise InputError(f"Gym's {type(space).__name__} spaces are not supported")

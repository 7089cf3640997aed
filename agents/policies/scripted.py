"""Policies that are not trained here: an env's expert, random play, and a user's own function."""

import inspect
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.agent import Decision, Policy
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.spaces import Arrays, Codec, Space, layout, sampling_mask, to_arrays
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.team import Team
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import resolve
from rollhouse.nn.actions import action_head
from rollhouse.training.policy_source import PolicySource

EXPERT = "expert"


class ExpertPolicy(Policy):
    """The env's own expert, or the named one."""

    def __init__(self, env: BatchedEnv, expert: str | None) -> None:
        super().__init__()
        self.env, self.expert = env, expert

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        return Decision(self.env.expert_action(self.expert))


class RandomPolicy(Policy):
    """Uniform over the legal discrete actions, and a clipped Gaussian over continuous ones."""

    def __init__(self, env: BatchedEnv) -> None:
        super().__init__()
        spec = EnvSpec.of(env)
        self.head, self.agent_shape = action_head(spec).to(env.device), spec.agent_shape

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        keys = random.bits(key, *self.agent_shape) if self.agent_shape else key
        outputs = torch.zeros(*keys.shape, self.head.input_size, device=key.device)
        return Decision(self.head.to_action(self.head.choose(outputs, step.action_mask, keys, greedy=False)))


class UserPolicy(Policy):
    """`module:name` on one env: a function from an observation to an action, or an object or class with `act`.

    Its `reset`, if it has one, is called before each episode. It gets the mask if it has an `action_mask` parameter.
    `options` are keywords for a class's constructor, or else for each call.
    """

    capturable = False  # it takes and returns NumPy values

    def __init__(self, reference: str, env: BatchedEnv, options: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        player, options = resolve(reference), dict(options or {})
        if isinstance(player, type):
            _require_call(f"{reference} cannot be built", player, **options)
            player, options = player(**options), {}
        choose = getattr(player, "act", player)
        if not callable(choose):
            raise InputError(f"{reference} must be a function of the observation, or have an `act` method")
        self._wants_mask = "action_mask" in getattr(_signature(choose), "parameters", ())
        mask = {"action_mask": None} if self._wants_mask else {}
        _require_call(f"{reference} cannot be called with one observation", choose, None, **(options | mask))
        self._choose, self._reset = partial(choose, **options), getattr(player, "reset", None)
        self.reference, self.env, self._observations = reference, env, Codec(env.observation_space)

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        return {"first": torch.ones(rows, dtype=torch.bool, device=device)}

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        if self._reset is not None and memory["first"].item():
            self._reset()
        arrays = to_arrays(step.obs)
        mask = None if step.action_mask is None else step.action_mask[0].cpu().numpy()
        if (team := self.env.team) is None:
            own = None if mask is None else sampling_mask(self.env.action_space, mask)
            answer = self._ask(self._observations.decode(arrays, 0), own)
            action = self._checked(answer, self.env.action_space, self.env.action_names)
        else:
            alive = [step.alive is None or bool(step.alive[0, agent]) for agent in range(len(team))]
            living = {name: agent for agent, name in enumerate(team.names) if alive[agent]}
            action = self._act_as_team(team, living, {name: array[0] for name, array in arrays.items()}, mask)
        return Decision(torch.tensor(action[None], device=key.device), {"first": torch.zeros_like(memory["first"])})

    def _ask(self, obs: Any, mask: Any) -> Any:
        return self._choose(obs, action_mask=mask) if self._wants_mask else self._choose(obs)

    def _act_as_team(self, team: Team, living: dict[str, int], arrays: Arrays, mask: Any) -> NDArray[Any]:
        obs = {name: team.decode_observation(arrays, agent) for name, agent in living.items()}
        if mask is not None:
            mask = {name: sampling_mask(team.action_spaces[agent], mask[agent]) for name, agent in living.items()}
        answer = self._ask(obs, mask)
        if not isinstance(answer, Mapping) or not living.keys() <= answer.keys():
            raise InputError(
                f"{self.reference} returned {reprlib.repr(answer)}, "
                f"and must return a dict with an action for each of {', '.join(living)}"
            )
        return team.encode_actions(
            {name: self._checked(answer[name], team.action_spaces[agent], owner=name) for name, agent in living.items()}
        )

    def _checked(self, answer: Any, space: Space, names: Sequence[str] | None = None, owner: str = "") -> NDArray[Any]:
        """`answer` in the tensor layout. A Box's bounds are left to the env, as Gymnasium leaves them."""
        value = answer.detach().cpu().numpy() if isinstance(answer, Tensor) else answer
        if isinstance(answer, str) and names and isinstance(space, spaces.Discrete):
            if answer not in names:
                raise InputError(f"{self.reference} returned an {unknown_name('action', answer, names)}")
            value = space.start + list(names).index(answer)
        shape, dtype = layout(space)
        with suppress(TypeError, ValueError):
            given = np.asarray(value).reshape(shape) if np.size(value) == 1 else np.asarray(value)
            if given.shape == shape and given.dtype.kind in "biuf" and np.isfinite(given).all():
                own = given.astype(space.dtype)
                if dtype.kind == "f" or ((own == given).all() and space.contains(own)):
                    return given.astype(dtype)
        returned = reprlib.repr(answer) + (f" for {owner}" if owner else "")
        raise InputError(f"{self.reference} returned {returned}, which is not an action of {space}")


class ExpertSource(PolicySource):
    """`expert[:NAME]`."""

    def open(self, env: BatchedEnv, env_id: str, env_kwargs: dict[str, Any]) -> tuple[BatchedEnv, Policy]:
        _refuse_options(self)
        return env, ExpertPolicy(env, self.argument or None)


class RandomSource(PolicySource):
    """`random`."""

    def open(self, env: BatchedEnv, env_id: str, env_kwargs: dict[str, Any]) -> tuple[BatchedEnv, Policy]:
        _refuse_options(self)
        return env, RandomPolicy(env)


class UserSource(PolicySource):
    """`module:function`, which plays one env at a time."""

    def batch_size(self, default: int, is_native: bool) -> int:
        return 1

    def open(self, env: BatchedEnv, env_id: str, env_kwargs: dict[str, Any]) -> tuple[BatchedEnv, Policy]:
        return env, UserPolicy(self.name, env, self.options)


def _refuse_options(source: PolicySource) -> None:
    if source.options:
        raise InputError(f"{source.name} takes no --policy-kwargs")


def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # some compiled functions have none
        return None


def _require_call(problem: str, function: Any, /, *args: Any, **kwargs: Any) -> None:
    try:
        if signature := _signature(function):
            signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"{problem}: {error}") from None

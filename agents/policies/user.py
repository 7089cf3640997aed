"""A user's own function or class as a policy, in one episode at a time or in several at once."""

import inspect
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.agent import Decision, Policy
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.spaces import Arrays, Codec, JoinedSpace, Space, layout, sampling_mask, to_arrays
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.team import Team
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import resolve
from rollhouse.training.evaluator import Playing
from rollhouse.training.policy_source import PolicySource


@runtime_checkable
class ReadsText(Protocol):
    """An env for which any text is an action."""

    def read_action(self, text: str) -> int: ...


class Player:
    """What `reference` names, ready to call. `options` go to a class's constructor, or else to each call."""

    def __init__(self, reference: str, options: Mapping[str, Any], is_alone: bool) -> None:
        player = resolve(reference)
        if isinstance(player, type):
            _require_call(f"{reference} cannot be built", player, **options)
            player, options = player(**options), {}
        elif hasattr(player, "reset") and not is_alone:
            raise InputError(f"{reference} keeps one episode's state, so for concurrent episodes name its class")
        choose = getattr(player, "act", player)
        if not callable(choose):
            raise InputError(f"{reference} must be a function of the observation, or have an `act` method")
        self._wants_mask = "action_mask" in getattr(_signature(choose), "parameters", ())
        mask = {"action_mask": None} if self._wants_mask else {}
        _require_call(f"{reference} cannot be called with one observation", choose, None, **{**options, **mask})
        self._choose, self.reset = partial(choose, **options), getattr(player, "reset", None)

    def ask(self, obs: Any, mask: Any) -> Any:
        return self._choose(obs, action_mask=mask) if self._wants_mask else self._choose(obs)


class UserPolicy(Policy):
    """`module:name`: a function from an observation to an action, or an object or class with `act`.

    Its `reset`, if it has one, is called before each episode. It gets the mask if it has an `action_mask` parameter.
    Each env has its own instance of a class. If `threaded`, it has a thread too, and `playing` must see the episodes.
    """

    capturable = False  # it takes and returns NumPy values

    def __init__(
        self, reference: str, env: BatchedEnv, options: Mapping[str, Any] | None = None, threaded: bool = True
    ) -> None:
        super().__init__()
        self._players = [Player(reference, options or {}, env.num_envs == 1) for _ in range(env.num_envs)]
        reader = env.unwrapped if isinstance(env.unwrapped, ReadsText) else None
        self._asker = Asker(reference, EnvSpec.of(env), env.action_names, reader)
        # After Ctrl-C, this kind of pool doesn't wait for the calls in flight.
        self.playing, self._pool = Playing(), ThreadPool(env.num_envs) if threaded and env.num_envs > 1 else None

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        return {"first": torch.ones(rows, dtype=torch.bool, device=device)}

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        act_in = partial(self._act_in, step, to_arrays(step.obs), memory["first"].tolist())
        if self._pool is None:
            actions = np.stack([*map(act_in, range(len(key)))])
        else:
            rows = list(self.playing.rows)
            chosen = self._pool.map(torch.no_grad()(act_in), rows, chunksize=1)  # the grad mode is a thread's own
            actions = np.stack([chosen[0]] * len(key))  # idle rows take no step
            actions[rows] = chosen
        return Decision(torch.tensor(actions, device=key.device), {"first": torch.zeros_like(memory["first"])})

    def close(self) -> None:
        if self._pool is not None:
            self._pool.terminate()

    def _act_in(self, step: Step, arrays: Arrays, first: list[bool], row: int) -> NDArray[Any]:
        player = self._players[row]
        if player.reset is not None and first[row]:
            player.reset()
        return self._asker.ask(player, step, arrays, row)


class Asker:
    """Shows a player one row of a step in Gymnasium's or PettingZoo's form, and checks its answer."""

    def __init__(
        self, reference: str, spec: EnvSpec, action_names: Sequence[str] | None = None, reader: ReadsText | None = None
    ) -> None:
        self.reference, self._spec, self._action_names, self._reader = reference, spec, action_names, reader
        self._observations = Codec(spec.observation_space)

    def ask(self, player: Player, step: Step, arrays: Arrays, row: int) -> NDArray[Any]:
        mask = None if step.action_mask is None else step.action_mask[row].cpu().numpy()
        if (team := self._spec.team) is None:
            own = None if mask is None else sampling_mask(self._spec.action_space, mask)
            answer = player.ask(self._observations.decode(arrays, row), own)
            if self._reader is not None and isinstance(answer, str):
                return np.array(self._reader.read_action(answer))
            return self._checked(answer, self._spec.action_space, self._action_names)
        living = {name: agent for agent, name in enumerate(team.names) if step.alive is None or step.alive[row, agent]}
        return self._act_as_team(player, team, living, {name: array[row] for name, array in arrays.items()}, mask)

    def _act_as_team(
        self, player: Player, team: Team, living: dict[str, int], arrays: Arrays, mask: Any
    ) -> NDArray[Any]:
        obs = {name: team.decode_observation(arrays, agent) for name, agent in living.items()}
        if mask is not None:
            mask = {name: sampling_mask(team.action_spaces[agent], mask[agent]) for name, agent in living.items()}
        answer = player.ask(obs, mask)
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
        with suppress(InputError, TypeError, ValueError):
            if isinstance(space, JoinedSpace) and not isinstance(value, np.ndarray):
                value = space.pack(value)
            given = np.asarray(value).reshape(shape) if np.size(value) == 1 else np.asarray(value)
            if given.shape == shape and given.dtype.kind in "biuf" and np.isfinite(given).all():
                own = given.astype(space.dtype)
                if dtype.kind == "f" or ((own == given).all() and space.contains(own)):
                    return given.astype(dtype)
        returned = reprlib.repr(answer) + (f" for {owner}" if owner else "")
        raise InputError(f"{self.reference} returned {returned}, which is not an action of {space}")


class UserSource(PolicySource):
    """`module:function`, which plays one episode at a time unless `concurrency` asks for more."""

    def batch_size(self, default: int, is_native: bool) -> int:
        return min(self.concurrency or 1, self.episodes or self.concurrency or 1)

    def open(self, env: BatchedEnv, env_id: str, env_kwargs: dict[str, Any]) -> tuple[BatchedEnv, Policy]:
        self._policy = UserPolicy(self.name, env, self.options)
        self.callbacks = [self._policy.playing]
        return env, self._policy

    def close(self) -> None:
        self._policy.close()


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

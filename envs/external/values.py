"""Reads what a simulator returns, and writes it into arrays."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollhouse.engine.mask_forms import has_legal_action, mask_rows
from rollhouse.engine.spaces import Arrays, Codec, Space
from rollhouse.engine.team import Team
from rollhouse.errors import InputError

SUCCESS_KEYS, EPISODE = ("success", "is_success"), "episode"
NUMBERS = (float, int, np.floating, np.integer, np.bool_)
FLOAT32_MAX = float(np.finfo(np.float32).max)


class ContractError(Exception):
    """The simulator returned something that its API does not allow. The message continues "env 3 ..."."""


class Writer:
    """Copies values of one space into rows of `arrays`, which are keyed like the space's leaves."""

    def __init__(self, what: str, space: Space, arrays: Arrays) -> None:
        self._what, self._codec, self._arrays = what, Codec(space), arrays
        self._parts = [
            (path, leaf.shape, arrays[key].dtype if leaf.dtype == np.uint64 else leaf.dtype, arrays[key])
            for key, (path, leaf) in self._codec.parts.items()  # a uint64 may not fit its int64
        ]

    def write(self, row: int | tuple[int, int], value: Any) -> None:
        # Most values are arrays just as declared, and copying those directly is several times quicker.
        try:
            for path, shape, dtype, target in self._parts:
                part = value
                for name in path:
                    part = part[name]
                if part.shape != shape or part.dtype != dtype:
                    break
                target[row] = part
            else:
                return
        except (AttributeError, IndexError, KeyError, TypeError):
            pass
        with _encoding(self._what):
            for key, array in self._codec.encode(value).items():
                self._arrays[key][row] = array


def team_observations(team: Team, observations: Mapping[Any, Any]) -> Arrays:
    """Observations by agent, as padded `[agents, ...]` arrays."""
    with _encoding("observation"):
        return team.encode_observations({str(name): obs for name, obs in observations.items()})


@contextmanager
def _encoding(what: str) -> Iterator[None]:
    try:
        yield
    except (IndexError, InputError, OverflowError, TypeError, ValueError) as error:
        raise ContractError(f"returned a bad {what}: {error}") from None


def number(what: str, value: Any) -> float:
    """`value` as a float, or a `ContractError` that names `what`."""
    try:
        return float(value.item() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError):
        raise ContractError(f"returned a {what} that is not one number: {value!r:.80}") from None


def unpack_step(result: Any) -> tuple[Any, Any, Any, Any, Any, Any]:
    """`obs, reward, cost, terminated, truncated, info`. The cost is None unless the step has six values."""
    count = len(result) if isinstance(result, (tuple, list)) else 1
    if count == 5:
        return result[0], result[1], None, result[2], result[3], result[4]
    if count != 6:
        raise ContractError(f"returned {count} value(s) from step, and should return 5, or 6 with a cost")
    return result


def unpack_reset(result: Any) -> tuple[Any, Any]:
    """`obs, info`."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise ContractError("did not return an observation and an info dict from reset")
    return result


def agent_info(infos: Any, name: Any) -> Mapping[str, Any]:
    """One agent's info, or an empty one."""
    info = infos.get(name) if infos else None
    return info if isinstance(info, Mapping) else {}


def mask_row(mask: Any, space: Space) -> NDArray[np.bool_]:
    """An action mask in any accepted form as `[choices]` bool, with at least one legal action."""
    try:
        row = mask_rows(mask, space)
    except (InputError, TypeError, ValueError) as error:
        raise ContractError(f"returned a bad action mask for {space}: {error}") from None
    if not has_legal_action(row, space):
        raise ContractError("returned an action mask with no legal action")
    return row


def finite(value: Any) -> float | None:
    """`value` as one number that float32 holds, or None. An info may hold anything, so this never raises."""
    try:
        if not isinstance(value, NUMBERS):
            value = value.item() if hasattr(value, "item") else value[0] if _is_single(value) else value
        result = float(value)
    except Exception:
        return None
    return result if -FLOAT32_MAX <= result <= FLOAT32_MAX else None


def success(info: Mapping[str, Any]) -> bool | None:
    """None where `info` doesn't say."""
    found = None
    for key in SUCCESS_KEYS:
        if key in info and (flag := finite(info[key])) is not None:
            found = bool(found or flag)
    return found


def score(info: Mapping[str, Any]) -> float | None:
    """The total that Gymnasium's `RecordEpisodeStatistics` or SB3's `Monitor` gives as a game ends."""
    episode = info.get(EPISODE)
    return finite(episode.get("r")) if isinstance(episode, Mapping) else None


def bad_cost(value: Any) -> str:
    """The message for a cost that can't be read."""
    return f"returned a cost that is not one finite number: {value!r:.80}"


def _is_single(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 1

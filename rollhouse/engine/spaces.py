"""How a Gymnasium space is laid out in tensors, and conversion both ways.

Tensors hold the values that the space describes, `start` offsets included. Floats are float32, Discrete and
MultiDiscrete are int64, Text is padded UTF-8, and other dtypes stay. A Dict or Tuple becomes one flat dict whose
keys are paths such as `camera/rgb` or `0`, in sorted order. As an action it becomes one vector: see `joined_actions`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rollhouse.engine.text import decode_text, encode_text, text_capacity
from rollhouse.errors import InputError

if TYPE_CHECKING:  # simulator workers use this module, and start much sooner without torch
    import torch

    from rollhouse.engine.tensors import Obs

Space = spaces.Space[Any]
Arrays = dict[str, NDArray[Any]]
Path = tuple[str | int, ...]

ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# The key under which a space without parts appears among its own leaves.
ROOT = ""
_NO_BOUND = 1e30  # envs write such numbers, and float32's largest, for infinity


class Layout(NamedTuple):
    """The shape and dtype of one env's value in tensors."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def torch_dtype(self) -> torch.dtype:
        import torch

        return torch.from_numpy(np.empty(0, self.dtype)).dtype


class JoinedSpace(spaces.Space[Any], ABC):
    """The actions of a Dict or Tuple as one vector. `join_actions` makes one."""

    original: Space
    parts: dict[str, Space]  # by the keys of `leaves`, in the order of their columns

    @abstractmethod
    def pack(self, value: Any, batch_shape: tuple[int, ...] = ()) -> NDArray[Any]:
        """`[*batch_shape, width]`, from one action of `original` or from a vector env's batch of them."""

    @abstractmethod
    def unpack(self, actions: NDArray[Any]) -> Any:
        """The inverse of `pack`."""

    @abstractmethod
    def nested_mask(self, row: NDArray[Any]) -> Any:
        """What `original.sample(mask=...)` takes."""


def original(space: Space) -> Space:
    """An action space as its env declares it."""
    return space.original if isinstance(space, JoinedSpace) else space


def nested(space: Space, value_of: Callable[[str, Space], Any], path: Path = ()) -> Any:
    """Dicts and tuples in the form of `space`, around the value of each key and leaf."""
    if isinstance(space, spaces.Dict):
        return {name: nested(part, value_of, (*path, name)) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nested(part, value_of, (*path, position)) for position, part in enumerate(space))
    return value_of(_key(path), space)


def leaves(space: Space) -> dict[str, Space]:
    """The parts of an observation space by key. Raises `InputError` for a space that we can't hold."""
    return {key: leaf for key, (_, leaf) in _paths(space).items()}


def layout(leaf: Space) -> Layout:
    """The shape and dtype of one env's value."""
    if isinstance(leaf, spaces.Text):
        return Layout((text_capacity(leaf),), np.dtype(np.uint8))
    assert leaf.shape is not None
    dtype = np.dtype(leaf.dtype)
    if dtype.kind == "f":
        return Layout(leaf.shape, np.dtype(np.float32))
    torch_lacks_operators = dtype.kind == "u" and dtype.itemsize > 1
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) or torch_lacks_operators:
        return Layout(leaf.shape, np.dtype(np.int64))
    return Layout(leaf.shape, dtype)


def is_image(leaf: Space) -> bool:
    """What codecs and camera wrappers take: a uint8 Box of `[height, width, channels]`, 16 pixels a side or more.

    Networks read more layouts: see `pictures`.
    """
    if not isinstance(leaf, spaces.Box) or leaf.dtype != np.uint8 or len(leaf.shape) != 3:
        return False
    return min(leaf.shape[:2]) >= 16 and leaf.shape[2] <= 16


def with_leaf(space: Space, key: str, leaf: Space) -> Space:
    """`space`, with another leaf under a key of `leaves`."""
    first, _, rest = key.partition("/")
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(n, with_leaf(part, rest, leaf) if n == first else part) for n, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(with_leaf(part, rest, leaf) if str(n) == first else part for n, part in enumerate(space))
    return leaf


def camera(space: Space, key: str = "") -> tuple[str, tuple[int, ...]]:
    """The key and shape of an image: the named one, or else the only one, or else `rgb`."""
    images = {name: layout(leaf).shape for name, leaf in leaves(space).items() if is_image(leaf)}
    if not images:
        raise InputError(
            "the observation has no image: a uint8 Box of [height, width, channels], 16 pixels or more. "
            "--wrap pixels converts grey, float and channels-first ones"
        )
    key = key or (next(iter(images)) if len(images) == 1 else "rgb")
    if key not in images:
        raise InputError(f"the observation has no image {key!r}; give as the key one of {', '.join(map(repr, images))}")
    return key, images[key]


def check_action_space(space: Space) -> None:
    """Raise `InputError` for an action space that one tensor can't hold."""
    kind = type(space).__name__
    if isinstance(space, spaces.Dict | spaces.Tuple):
        raise InputError(
            f"a batched env's actions are one tensor, so {kind} action spaces must be joined: set action_space = "
            "join_actions(space), from rollhouse.engine.joined_actions, whose `split` gives the parts"
        )
    if not isinstance(space, (*ACTION_SPACES, JoinedSpace)):
        raise InputError(
            f"{kind} action spaces are not supported; use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
        )


def bounded(space: spaces.Box) -> NDArray[np.bool_]:
    """Where a Box has both bounds, however far apart. The extremes of a wide dtype stand for none."""
    dtype = space.low.dtype
    limit = np.iinfo(dtype).max if dtype.kind in "iu" and dtype.itemsize >= 4 else _NO_BOUND
    return np.maximum(np.abs(space.low.astype(np.float64)), np.abs(space.high.astype(np.float64))) < float(limit)


def value_range(space: Space) -> tuple[NDArray[Any], NDArray[Any]]:
    """The least and greatest values that we accept. For a Box that is any finite one, as many envs overstep theirs."""
    if isinstance(space, JoinedSpace):
        lows, highs = zip(*map(value_range, space.parts.values()), strict=True)
        return np.concatenate(lows, axis=None), np.concatenate(highs, axis=None)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        start = np.asarray(space.start, np.int64)
        return start, start + part_sizes(space).reshape(start.shape) - 1
    largest = float(np.finfo(np.float32).max)
    low, high = (0, 1) if isinstance(space, spaces.MultiBinary) else (-largest, largest)
    return np.full(space.shape or (), low), np.full(space.shape or (), high)


def part_sizes(space: Space) -> NDArray[np.int64]:
    """How many choices each part of a discrete space has, flattened. A MultiBinary's bits have two, and a Box none."""
    if isinstance(space, JoinedSpace):
        return np.concatenate([*map(part_sizes, space.parts.values())])
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
    return np.full(math.prod(space.shape) if isinstance(space, spaces.MultiBinary) else 0, 2, np.int64)


def choice_count(space: Space) -> int:
    """The width of the mask of `space`: 0 where it can have none."""
    return int(space.n) if isinstance(space, spaces.Discrete) else int(part_sizes(space).sum())


def sampling_mask(space: Space, row: NDArray[Any]) -> Any:
    """What `space.sample(mask=...)` takes, from one row of `Step.action_mask`. Padding is dropped."""

    def split(counts: NDArray[Any], flat: NDArray[np.int8]) -> Any:
        if counts.ndim == 0:
            return flat
        ends = np.cumsum([part.sum() for part in counts])
        return tuple(map(split, counts, np.split(flat, ends[:-1])))

    if isinstance(space, JoinedSpace):
        return space.nested_mask(row)
    flat = row[: choice_count(space)].astype(np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        return split(space.nvec.astype(np.int64), flat)
    if isinstance(space, spaces.MultiBinary):  # 0 and 1 fix a bit, and 2 leaves it free
        return (flat[1::2] * (1 + flat[::2])).reshape(space.shape)
    return flat if isinstance(space, spaces.Discrete) else None


def as_dict(obs: Obs) -> dict[str, torch.Tensor]:
    """An observation keyed like `leaves`, whether or not its space has parts."""
    return obs if isinstance(obs, dict) else {ROOT: obs}


def from_dict(tensors: dict[str, torch.Tensor]) -> Obs:
    """The inverse of `as_dict`."""
    return tensors.get(ROOT, tensors)


class Codec:
    """Converts between Gymnasium's values for one space and batches of arrays in the tensor layout."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.parts = _paths(space)
        self.layouts = {key: layout(leaf) for key, (_, leaf) in self.parts.items()}

    def encode(self, value: Any, batch_shape: tuple[int, ...] = ()) -> Arrays:
        """One value, or a batch as Gymnasium's vector envs give it. The arrays may alias `value`."""
        arrays = {}
        for key, (path, leaf) in self.parts.items():
            part, (shape, dtype) = _follow(value, path), self.layouts[key]
            if isinstance(leaf, spaces.Text):
                texts = [part] if isinstance(part, str) else list(np.ravel(part))
                if not all(isinstance(text, str) for text in texts):
                    raise InputError(f"{describe_key(key)} should be text, and is {type(part).__name__}")
                array = encode_text(texts, shape[0]).reshape(*np.shape(part), *shape)
            elif isinstance(leaf, JoinedSpace) and not isinstance(part, np.ndarray):
                array = leaf.pack(part, batch_shape)
            else:
                array = _converted(part, dtype, key, leaf)
            if array.shape != batch_shape + shape:
                raise InputError(f"{describe_key(key)} has shape {array.shape}, and should have {batch_shape + shape}")
            arrays[key] = array
        return arrays

    def batch_shape(self, value: Any) -> tuple[int, ...]:
        """The leading axes that `value` has beyond the space's own: `()` for a single value."""
        path, leaf = next(iter(self.parts.values()))
        shape = np.shape(_follow(value, path))
        return shape[: max(0, len(shape) - len(leaf.shape or ()))]

    def decode(self, arrays: Mapping[str, NDArray[Any]], index: int | slice | Sequence[int] = slice(None)) -> Any:
        """A copy of row `index` as one Gymnasium value, or of several rows as a vector env's batch."""

        def build(key: str, space: Space) -> Any:
            rows = arrays[key][index]
            if isinstance(space, spaces.Text):
                return decode_text(rows) if rows.ndim == 1 else tuple(decode_text(row) for row in rows)
            if isinstance(space, JoinedSpace):
                return space.unpack(rows)
            copy = np.array(rows, dtype=space.dtype)
            return copy[()] if isinstance(space, spaces.Discrete) else copy

        return nested(self.space, build)


def to_arrays(obs: Obs) -> Arrays:
    """Host arrays, which alias CPU tensors."""
    return {key: tensor.detach().cpu().numpy() for key, tensor in as_dict(obs).items()}


def to_tensors(arrays: Arrays, device: torch.device) -> Obs:
    """Tensors on `device`, which alias the arrays on the CPU where they can."""
    import torch

    return from_dict(
        {key: torch.from_numpy(np.require(a, requirements=["C", "W"])).to(device) for key, a in arrays.items()}
    )


def _key(path: Path) -> str:
    return "/".join(map(str, path))


def describe_key(key: str) -> str:
    """How messages name the part of a value under a key of `leaves`."""
    return f"the value under {key!r}" if key else "the value"


def _converted(value: Any, dtype: np.dtype[Any], key: str, leaf: Space) -> NDArray[Any]:
    """`value` as `dtype`. Floats may be rounded to float32, and any other change is refused."""
    given = np.asarray(value)
    if given.dtype == dtype:
        return given
    if given.dtype.kind in "cSU":
        raise InputError(f"{describe_key(key)} should hold real numbers, and is {value!r:.80}")
    if dtype.kind == "f" or np.can_cast(given.dtype, dtype):
        return given.astype(dtype)
    with np.errstate(invalid="ignore"):
        array = given.astype(dtype)
    if (changed := array != given).any():
        raise InputError(
            f"{describe_key(key)} holds values that are not {leaf.dtype}, such as {given[changed].flat[0]}; "
            "its space should declare the dtype that it has"
        )
    return array


def _follow(value: Any, path: Path) -> Any:
    try:
        for part in path:
            value = value[part]
    except (KeyError, IndexError, TypeError):
        raise InputError(f"{describe_key(_key(path))} is missing") from None
    return value


def _paths(space: Space, path: Path = ()) -> dict[str, tuple[Path, Space]]:
    if isinstance(space, (*ACTION_SPACES, JoinedSpace, spaces.Text)):
        return {_key(path): (path, space)}
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        raise InputError(
            f"{type(space).__name__} spaces{f' (under {_key(path)!r})' if path else ''} are not supported; "
            "use Box, Discrete, MultiDiscrete, MultiBinary, Text, Tuple or Dict"
        )
    found: dict[str, tuple[Path, Space]] = {}
    for name, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        inner = _paths(part, (*path, name))
        if clash := found.keys() & inner.keys():
            raise InputError(f"two parts of the space have the path {clash.pop()!r}")
        found |= inner
    if not found and not path:
        raise InputError(f"the {type(space).__name__} space is empty")
    return dict(sorted(found.items()))

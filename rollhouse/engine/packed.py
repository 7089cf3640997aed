"""A replay buffer's field of frames, kept on the host as a codec's streams."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rollhouse.engine.tensors import Tensors


class ReplayCodec(Protocol):
    """Lossless compression of uint8 `[B, H, W, C]` frames, as `rollhouse.data.codecs.open_codec` gives."""

    def encode(self, frames: ArrayLike, /) -> list[bytes]: ...

    def decode(self, streams: Sequence[bytes], /) -> NDArray[np.uint8]: ...


class PackedField:
    """`size` entries that each hold frames of `shape`, which is `[..., H, W, C]`."""

    def __init__(self, codec: ReplayCodec, shape: tuple[int, ...], size: int) -> None:
        self.codec, self.shape = codec, shape
        self._streams = np.full((size, math.prod(shape[:-3])), b"", object)

    @staticmethod
    def suits(values: Tensor) -> bool:
        """Whether `[T, N, ...]` values are images."""
        return values.dtype == torch.uint8 and values.dim() >= 5 and values.shape[-1] <= 16 <= min(values.shape[-3:-1])

    def write(self, indices: Tensor, values: Tensor) -> None:
        streams = np.empty(len(indices) * self._streams.shape[1], object)
        streams[:] = self.codec.encode(values.flatten(0, -4).cpu().numpy())
        self._streams[indices.cpu().numpy()] = streams.reshape(len(indices), -1)

    def read(self, indices: Tensor) -> Tensor:
        frames = self.codec.decode(self._streams[indices.cpu().numpy()].ravel().tolist())
        return torch.from_numpy(frames).view(len(indices), *self.shape).to(indices.device)

    def state_dict(self) -> Tensors:
        streams = self._streams.ravel().tolist()
        return {
            "bytes": torch.from_numpy(np.frombuffer(bytearray().join(streams), np.uint8)),
            "lengths": torch.tensor([*map(len, streams)], dtype=torch.int32),
            "shape": torch.tensor([len(self._streams), *self.shape]),
        }

    @classmethod
    def from_state(cls, codec: ReplayCodec, state: Tensors) -> "PackedField":
        size, *shape = state["shape"].tolist()
        field, ends = cls(codec, tuple(shape), size), state["lengths"].cumsum(0)[:-1].cpu().numpy()
        field._streams.ravel()[:] = [part.tobytes() for part in np.split(state["bytes"].cpu().numpy(), ends)]
        return field

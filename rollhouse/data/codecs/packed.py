"""A replay buffer's field of frames, kept on the host as a codec's streams."""

import math

import numpy as np
import torch
from torch import Tensor

from rollhouse.data.codecs.frames import FrameCodec
from rollhouse.engine.tensors import Tensors


class PackedField:
    """Cells that each hold frames of `shape`, which is `[..., H, W, C]`."""

    def __init__(self, codec: FrameCodec, shape: tuple[int, ...], cells: int) -> None:
        self.codec, self.shape = codec, shape
        self._streams = np.full((cells, math.prod(shape[:-3])), b"", object)

    @staticmethod
    def suits(values: Tensor) -> bool:
        """Whether `[T, N, ...]` values are images."""
        return values.dtype == torch.uint8 and values.dim() >= 5 and values.shape[-1] <= 16 <= min(values.shape[-3:-1])

    def write(self, cells: Tensor, values: Tensor) -> None:
        streams = np.empty(len(cells) * self._streams.shape[1], object)
        streams[:] = self.codec.encode(values.flatten(0, -4).cpu().numpy())
        self._streams[cells.cpu().numpy()] = streams.reshape(len(cells), -1)

    def read(self, cells: Tensor) -> Tensor:
        frames = self.codec.decode(self._streams[cells.cpu().numpy()].ravel().tolist())
        return torch.from_numpy(frames).view(len(cells), *self.shape).to(cells.device)

    def state_dict(self) -> Tensors:
        streams = self._streams.ravel().tolist()
        return {
            "bytes": torch.from_numpy(np.frombuffer(bytearray().join(streams), np.uint8)),
            "lengths": torch.tensor([*map(len, streams)], dtype=torch.int32),
            "shape": torch.tensor([len(self._streams), *self.shape]),
        }

    @classmethod
    def from_state(cls, codec: FrameCodec, state: Tensors) -> "PackedField":
        cells, *shape = state["shape"].tolist()
        field, ends = cls(codec, tuple(shape), cells), state["lengths"].cumsum(0)[:-1].cpu().numpy()
        field._streams.ravel()[:] = [part.tobytes() for part in np.split(state["bytes"].cpu().numpy(), ends)]
        return field

"""The bytes that carry part of a vector: its values, and then their positions in the narrowest type that fits."""

import torch
from torch import Tensor


class SparseFormat:
    """Messages of `kept` out of `size` numbers. Where positions would cost more than they save, all are sent."""

    def __init__(self, size: int, kept: int, dtype: torch.dtype) -> None:
        self.size, self.dtype = size, dtype
        self._position = torch.uint8 if size <= 2**8 else torch.uint16 if size <= 2**16 else torch.uint32
        self.dense = kept * (dtype.itemsize + self._position.itemsize) >= size * dtype.itemsize
        self.kept = size if self.dense else kept

    def pack(self, vectors: Tensor) -> Tensor:
        """A row of bytes for each row of `vectors`, holding its largest entries."""
        if self.dense:
            return vectors.to(self.dtype).contiguous().view(torch.uint8)
        positions = vectors.abs().topk(self.kept, sorted=False).indices
        parts = vectors.gather(1, positions).to(self.dtype), positions.to(self._position)
        return torch.cat([part.view(torch.uint8) for part in parts], 1)

    def unpack(self, messages: Tensor) -> tuple[Tensor, Tensor]:
        """The positions and the values, each `[messages, kept]`."""
        split = self.kept * self.dtype.itemsize
        values = self._read(messages[:, :split], self.dtype)
        if self.dense:
            return torch.arange(self.size, device=messages.device).expand_as(values), values
        return self._read(messages[:, split:], self._position).long(), values

    def _read(self, columns: Tensor, dtype: torch.dtype) -> Tensor:
        return columns.flatten().clone().view(dtype).view(-1, self.kept)  # the copy is aligned for `dtype`

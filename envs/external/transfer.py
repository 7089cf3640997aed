"""Copies a batch's steps to an accelerator and its actions back, through pinned memory. Never run on a GPU yet."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.tensors import Tensors
from rollhouse.envs.external.profile import Region


class Transfer:
    """`memory` holds the arrays at `regions`. `tensors` are views of its copy on `device`."""

    def __init__(self, memory: NDArray[np.uint8], regions: dict[str, Region], device: torch.device) -> None:
        self._memory, self._device = torch.from_numpy(memory), device
        size = max(region.stop for region in regions.values())
        self._staging = self._pinned(size, torch.uint8)
        self._copy = torch.zeros(size, dtype=torch.uint8, device=device)
        self.tensors: Tensors = {
            name: self._copy[start:stop].view(layout.torch_dtype).view(layout.shape)
            for name, (start, stop, layout) in regions.items()
        }
        self._received: dict[tuple[int, torch.Size, torch.dtype], Tensor] = {}
        self._event = torch.cuda.Event() if device.type == "cuda" else None

    def upload(self, size: int) -> None:
        """Start copying the first `size` bytes. Work that is queued on the device afterwards sees them."""
        if self._event is not None:  # the last upload may still be reading the staging memory
            self._event.synchronize()
        self._staging[:size].copy_(self._memory[:size])
        self._copy[:size].copy_(self._staging[:size], non_blocking=self._event is not None)
        self._record()

    def download(self, *tensors: Any) -> list[Any]:
        """Host copies of the tensors that are on the device, after one wait. They last until the next call."""
        copies = list(tensors)
        for index, tensor in enumerate(tensors):
            if isinstance(tensor, Tensor) and tensor.device.type == self._device.type:
                if (key := (index, tensor.shape, tensor.dtype)) not in self._received:
                    self._received[key] = self._pinned(tensor.shape, tensor.dtype)
                copies[index] = self._received[key].copy_(tensor.detach(), non_blocking=self._event is not None)
        self._record()
        if self._event is not None:
            self._event.synchronize()
        return copies

    def _record(self) -> None:
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(self._device))

    def _pinned(self, shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=self._device.type == "cuda")

"""A pool of output buffers. Page faults in a freshly allocated batch of frames would slow every step."""

import math
import weakref

import numpy as np
from numpy.typing import NDArray

_SMALL = 2**20  # the allocator already recycles blocks of this size
_KEPT = 3


class BufferPool:
    """Hands out uninitialised arrays, and reuses one's memory only when nothing refers to that array any more."""

    def __init__(self) -> None:
        self._blocks: list[tuple[NDArray[np.uint8], weakref.ref[NDArray[np.uint8]]]] = []

    def take(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Pass the result itself to `torch.from_numpy`: a NumPy view of it would not keep it alive."""
        size = math.prod(shape)
        if size < _SMALL:
            return np.empty(shape, np.uint8)
        free = [index for index, (block, user) in enumerate(self._blocks) if user() is None and len(block) >= size]
        if free:
            block = self._blocks.pop(min(free, key=lambda index: len(self._blocks[index][0])))[0]
        else:
            block = np.empty(size, np.uint8)
        array = block[:size].reshape(shape)
        self._blocks.append((block, weakref.ref(array)))
        if len(self._blocks) > _KEPT:
            self._blocks.pop(min(range(len(self._blocks)), key=lambda index: len(self._blocks[index][0])))
        return array

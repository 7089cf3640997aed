"""The arguments of a captured function, in tensors whose addresses stay fixed."""

from collections.abc import Hashable, Iterator
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

Leaf = Tensor | int | float


def flatten(value: Any, leaves: list[Leaf]) -> Hashable:
    """Append the tensors and numbers in `value` to `leaves`, and return its layout, for which one graph serves."""
    if isinstance(value, Tensor):
        leaves.append(value)
        return value.shape, value.dtype
    if isinstance(value, int | float) and not isinstance(value, bool):
        leaves.append(value)
        return isinstance(value, int), "number"
    if isinstance(value, list | tuple):
        return tuple([flatten(item, leaves) for item in value])
    if isinstance(value, dict):
        return tuple([(name, flatten(item, leaves)) for name, item in value.items()])
    if hasattr(value, "__dataclass_fields__"):
        return tuple([flatten(getattr(value, name), leaves) for name in value.__dataclass_fields__])
    return value


def rebuild(value: Any, leaves: Iterator[Tensor]) -> Any:
    """`value` with `leaves` in place of its tensors and numbers."""
    if isinstance(value, Tensor | int | float) and not isinstance(value, bool):
        return next(leaves)
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([rebuild(item, leaves) for item in value])
    if isinstance(value, dict):
        return {name: rebuild(item, leaves) for name, item in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        return type(value)(**{name: rebuild(getattr(value, name), leaves) for name in value.__dataclass_fields__})
    return value


def as_tensor(leaf: Leaf, device: torch.device) -> Tensor:
    """A number as a 0-d int64 or float32 tensor. It travels as a kernel's argument, so nothing waits for a copy."""
    if isinstance(leaf, Tensor):
        return leaf
    return torch.full((), leaf, dtype=torch.int64 if isinstance(leaf, int) else torch.float32, device=device)


class Buffers:
    """A tensor that the caller passes again and again, as a rollout's are, is read where it is. Others are copied."""

    def __init__(self, leaves: list[Leaf], earlier: list[Leaf], device: torch.device) -> None:
        """`earlier` are the leaves of the call before, or none, to copy all."""
        self._borrowed = [
            isinstance(leaf, Tensor) and leaf is before and leaf.device == device
            for leaf, before in zip_longest(leaves, earlier)
        ]
        self.tensors = [
            tensor if borrowed else tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
            for tensor, borrowed in zip((as_tensor(leaf, device) for leaf in leaves), self._borrowed, strict=True)
        ]

    def fill(self, leaves: list[Leaf]) -> bool:
        """False if another tensor has come in place of a borrowed one, which is not ours to overwrite."""
        for buffer, leaf, borrowed in zip(self.tensors, leaves, self._borrowed, strict=True):
            if borrowed:
                if leaf is not buffer:
                    return False
            elif isinstance(leaf, Tensor):
                buffer.copy_(leaf.detach() if leaf.requires_grad else leaf)
            else:
                buffer.fill_(leaf)
        return True

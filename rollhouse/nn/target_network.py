"""A frozen copy of a network that trails it, as the target of bootstrapping."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

from rollhouse.engine.tensors import Tensors

Network = TypeVar("Network", bound=nn.Module)


class TargetNetwork(Generic[Network]):
    def __init__(self, source: Network) -> None:
        self.network = copy.deepcopy(source).requires_grad_(False).eval()
        self._weights = [*self.network.parameters()], [*source.parameters()]
        self._buffers = [*self.network.buffers()], [*source.buffers()]

    @torch.no_grad()
    def follow(self, rate: float = 1.0) -> None:
        """Move this share of the way to the source's weights. Buffers, such as statistics, are copied whole."""
        torch._foreach_lerp_(*self._weights, rate)  # type: ignore[arg-type]
        if self._buffers[0]:
            torch._foreach_copy_(*self._buffers)

    def state_dict(self) -> Tensors:
        return self.network.state_dict()

    def load_state_dict(self, state: Tensors) -> None:
        self.network.load_state_dict(state)

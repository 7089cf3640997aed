"""Target networks for bootstrapping."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

from rollhouse.engine.tensors import Tensors

Network = TypeVar("Network", bound=nn.Module)


class TargetNetwork(Generic[Network]):
    """Holds `network`, a frozen copy of the online network `source`."""

    def __init__(self, source: Network) -> None:
        self.network = copy.deepcopy(source).requires_grad_(False).eval()
        self._weights = [*self.network.parameters()], [*source.parameters()]
        self._buffers = [*self.network.buffers()], [*source.buffers()]

    @torch.no_grad()
    def polyak_update(self, tau: float) -> None:
        """`target = (1 - tau) * target + tau * source`. Buffers, such as running statistics, are copied."""
        torch._foreach_lerp_(*self._weights, tau)  # type: ignore[arg-type]
        if self._buffers[0]:
            torch._foreach_copy_(*self._buffers)

    def hard_update(self) -> None:
        """Copy the source."""
        self.polyak_update(tau=1.0)

    def state_dict(self) -> Tensors:
        return self.network.state_dict()

    def load_state_dict(self, state: Tensors) -> None:
        self.network.load_state_dict(state)

"""An exponential moving average of weights, with the burn-in and annealing of Block et al. (2024)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from rollhouse.engine.tensors import Tensors, prefixed


class WeightAverage:
    """Follows a module's trainable weights. Its buffers, such as a normaliser's, are used as they are.

    Each weight counts its own updates, since several optimisers may move parts of one module at different rates.
    """

    def __init__(self, module: nn.Module, burn_in: int, power: float, floor: float) -> None:
        self.burn_in, self.power, self.floor = burn_in, power, floor
        self.raw = {name: weights for name, weights in module.named_parameters() if weights.requires_grad}
        self.mean = {  # half precision would round small updates away
            name: weights.detach().to(torch.promote_types(weights.dtype, torch.float32), copy=True)
            for name, weights in self.raw.items()
        }
        self._counts = dict.fromkeys(self.raw, 0)

    def rate(self, count: int) -> float:
        """The weight of the new iterate in update number `count`, from 1."""
        return 1.0 if count <= self.burn_in else max((count - self.burn_in) ** -self.power, self.floor)

    @torch.no_grad()
    def update(self, names: Sequence[str] | None = None) -> None:
        """Take in the present values of the named weights, or of all."""
        for name in self.raw if names is None else names:
            self._counts[name] += 1
            mean = self.mean[name]
            mean.lerp_(self.raw[name].to(mean.dtype), self.rate(self._counts[name]))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The module holds the average meanwhile. In place, because optimisers and graphs keep its addresses."""
        kept = {name: weights.detach().clone() for name, weights in self.raw.items()}
        self._fill(self.mean)
        try:
            yield
        finally:
            self._fill(kept)

    def _fill(self, values: Tensors) -> None:
        for name, weights in self.raw.items():
            weights.detach().copy_(values[name])

    def state_dict(self) -> Tensors:
        return prefixed("mean", self.mean) | {"counts": torch.tensor([*self._counts.values()])}

    def load_state_dict(self, state: Tensors) -> None:
        for name, mean in self.mean.items():
            mean.copy_(state[f"mean.{name}"])
        self._counts = dict(zip(self.raw, state["counts"].tolist(), strict=True))

"""An exponential moving average (EMA) of weights, with the burn-in and annealing of Block et al. (2024)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollhouse.engine.capture import fused
from rollhouse.engine.tensors import Tensors, on_host, prefixed


class WeightAverage:
    """The EMA of a module's trainable weights. Buffers, such as a normaliser's, are not averaged.

    Each weight counts its own updates, since several optimisers may step parts of one module at different frequencies.
    """

    def __init__(self, module: nn.Module, burn_in: int, power: float, floor: float) -> None:
        self.burn_in, self.power, self.floor = burn_in, power, floor
        self.raw = {name: weights for name, weights in module.named_parameters() if weights.requires_grad}
        self.mean = {  # half precision would round small updates away
            name: weights.detach().to(torch.promote_types(weights.dtype, torch.float32), copy=True)
            for name, weights in self.raw.items()
        }
        self._counts = {name: mean.new_zeros((), dtype=torch.int64) for name, mean in self.mean.items()}

    def updater(self, names: Sequence[str], flat: Tensor | None = None) -> Callable[[], None]:
        """A capturable callback that updates the EMA of the named weights. Call it after each optimiser step.

        If they are views of `flat`, in order, it takes one operation. Get all updaters before the first step.
        """
        if not names:
            return lambda: None
        count = self._counts[names[0]]
        self._counts |= dict.fromkeys(names, count)
        if flat is None:
            return partial(self._update, [self.mean[name] for name in names], [self.raw[n].data for n in names], count)
        means = torch.cat([self.mean[name].flatten() for name in names])
        for name, view in zip(names, means.split([self.raw[name].numel() for name in names]), strict=True):
            self.mean[name] = view.view_as(self.raw[name])
        return partial(self._update, [means], [flat], count)

    def tau(self, count: Any) -> Any:
        """The weight of the new iterate in update number `count`, which starts at 1 and may be a scalar tensor."""
        at_least: Any = torch.clamp_min if isinstance(count, Tensor) else max
        return at_least(at_least(count - self.burn_in, 1) ** -self.power, self.floor)

    @fused
    def _update(self, means: list[Tensor], weights: list[Tensor], count: Tensor) -> None:
        count.add_(1)
        tau = self.tau(int(count) if on_host(count) else count.float())
        for mean, latest in zip(means, weights, strict=True):
            mean.lerp_(latest.to(mean.dtype), tau)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Temporarily load the EMA into the module: in place, since optimisers and graphs keep its addresses."""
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
        return prefixed("mean", self.mean) | {"counts": torch.stack([*self._counts.values()])}

    def load_state_dict(self, state: Tensors) -> None:
        for name, mean in self.mean.items():
            mean.copy_(state[f"mean.{name}"])
        for count, stored in zip(self._counts.values(), state["counts"], strict=True):
            count.copy_(stored)

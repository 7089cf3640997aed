"""Re-dilation: widening a U-Net's receptive field for one call, without changing a weight."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

Rates = tuple[float, float]  # down and across


def convolutions(unet: nn.Module) -> dict[nn.Conv2d, int]:
    """Each 3×3 convolution of a diffusers U-Net's blocks, with its depth: 0 at full resolution."""
    deepest, found = len(unet.get_submodule("down_blocks")) - 1, {}  # type: ignore[arg-type]
    for name, layer in unet.named_modules():
        block = re.match(r"(down|up|mid)_blocks?\.(\d*)", name)
        if block and isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            number = int(block[2] or 0)
            found[layer] = number if block[1] == "down" else deepest - number
    return found


@cache
def dispersion(eta: float = 0.05) -> Tensor:
    """`[25, 9]`: from a 3×3 kernel to the 5×5 one that does to an image of twice the size what it does to the image."""
    units = torch.eye(49, dtype=torch.float64).view(49, 1, 7, 7)
    enlarged = partial(functional.interpolate, scale_factor=2, mode="bilinear")

    def taps(images: Tensor, side: int) -> Tensor:
        kernels = torch.eye(side**2, dtype=torch.float64).view(-1, 1, side, side)
        return functional.conv2d(images, kernels, padding="same")

    def rows(large: Tensor, small: Tensor) -> Tensor:
        return torch.cat([large.movedim(1, -1).flatten(0, 2), eta * small.movedim(1, -1).flatten(0, 2)])

    wide, narrow = rows(taps(enlarged(units), 5), taps(units, 5)), rows(enlarged(taps(units, 3)), taps(units, 3))
    return torch.linalg.lstsq(wide, narrow).solution.float()


def dilated(layer: nn.Conv2d, rates: Rates, disperse: bool, features: Tensor) -> Tensor:
    """For a fractional rate, the features are stretched until it is whole."""
    weight, reach = layer.weight, 1
    if disperse and min(rates) >= 2:
        weight = (weight.flatten(2) @ dispersion().to(weight).T).unflatten(2, (5, 5))
        rates, reach = (rates[0] / 2, rates[1] / 2), 2
    own: tuple[int, ...] = layer.padding  # type: ignore[assignment]
    sides, whole = features.shape[2:], [math.ceil(rate) for rate in rates]
    size = [(side + 2 * pad - 3) // stride + 1 for side, pad, stride in zip(sides, own, layer.stride, strict=True)]
    if whole != list(rates):
        longer = [round(side * up / rate) for side, up, rate in zip(sides, whole, rates, strict=True)]
        features = functional.interpolate(features, longer, mode="bilinear")
    padding = [pad + reach * rate - 1 for pad, rate in zip(own, whole, strict=True)]
    result = functional.conv2d(features, weight, layer.bias, layer.stride, padding, whole, layer.groups)
    return result if list(result.shape[2:]) == size else functional.interpolate(result, size, mode="bilinear")


@contextmanager
def redilated(unet: nn.Module, rates: Mapping[int, Rates], disperse: bool = False) -> Iterator[None]:
    """Within it, the convolutions at each depth of `rates` are dilated so."""
    chosen = {layer: rates[depth] for layer, depth in convolutions(unet).items() if depth in rates}
    try:
        for layer, own in chosen.items():
            vars(layer)["forward"] = partial(dilated, layer, own, disperse)
        yield
    finally:
        for layer in chosen:
            vars(layer).pop("forward", None)

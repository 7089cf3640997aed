"""The trained layers on either side of the language model."""

import torch
from torch import Tensor, nn


class SlowLinear(nn.Linear):
    """A linear layer whose learning lr_scale, under Adam or SOAP, is in effect multiplied by `lr_scale`."""

    def __init__(self, inputs: int, outputs: int, lr_scale: float, bias_deviation: float | None = None) -> None:
        super().__init__(inputs, outputs)
        self.lr_scale = lr_scale
        if bias_deviation:
            nn.init.normal_(self.bias, std=bias_deviation)
        for parameter in self.parameters():
            parameter.data /= lr_scale

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.lr_scale


class Readout(nn.Module):
    """One linear map of all the backbone's outputs and the features, in a block for each."""

    def __init__(self, sizes: list[int], features: int, outputs: int) -> None:
        super().__init__()
        self.sizes = [*sizes, features]
        self.blocks = nn.ModuleList(nn.Linear(size, outputs) for size in self.sizes)

    def forward(self, joined: Tensor) -> Tensor:
        parts = zip(self.blocks, joined.split(self.sizes, -1), strict=True)
        return torch.stack([block(part) for block, part in parts]).sum(0) / len(self.sizes) ** 0.5

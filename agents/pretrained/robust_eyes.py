"""A vision encoder for other looks and renderers. `scripts/pretrain_eyes.py --encoder robust` makes its weights."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.agents.pretrained.eyes import RoomEncoder, as_pixels, load_eyes
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.rearrange.world import CATEGORIES, SLOTS, SPOTS

ROBUST_WEIGHTS = Path(__file__).with_name("rearrange-eyes-robust.safetensors")
CROP = 12  # samples along the side of a slot's square


class RobustEyes(RoomEncoder):
    """Tells the spot, and then crops and classifies each of its slots, and the hand. `present` is an expected count."""

    file_format = {"format": "rollhouse-robust-eyes", "version": "1"}
    file_dtype = torch.float16

    def __init__(self) -> None:
        super().__init__()
        self.squares = nn.Buffer(torch.zeros(len(SPOTS) + 1, SLOTS + 1, 3))  # `LabelledScenes.slot_squares`
        self.convolutions = nn.Sequential(nn.Conv2d(3, 32, 4, 2, 1), nn.ReLU(True), nn.Conv2d(32, 72, 3), nn.ReLU(True))
        self.classifier = nn.Sequential(nn.Linear(72 * 16, 128), nn.ReLU(True), nn.Linear(128, 1 + len(CATEGORIES)))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def logits(self, frames: Tensor) -> Tensors:
        """`slots` is [B, SLOTS, 1 + categories], where the first class is an empty slot."""
        room = self.read_room(frames)[0]
        squares = self.squares[room["spot"].argmax(-1)]
        slots, held = self.classify(frames, squares, square_grid(frames.device)).split([SLOTS, 1], 1)
        return {"slots": slots, "has_slots": squares[:, 0, 2:] > 0, "held": held[:, 0], **room}

    def present(self, logits: Tensors) -> Tensor:
        return logits["slots"].softmax(-1)[..., 1:].sum(1) * logits["has_slots"]

    def classify(self, frames: Tensor, squares: Tensor, grid: Tensor) -> Tensor:
        """Logits `[B, K, 1 + categories]` of `squares` `[B, K, 3]`, sampled at `grid` `[..., CROP, CROP, 2]`."""
        points = (2 * squares[..., None, None, :2] - 1) + squares[..., None, None, 2:] * grid
        crops = functional.grid_sample(as_pixels(frames), points.flatten(1, 2), "bilinear", "border", False)
        crops = crops.permute(0, 2, 3, 1).reshape(-1, CROP, CROP, 3).contiguous().permute(0, 3, 1, 2)
        features = self.convolutions(crops / 64 - 2).permute(0, 2, 3, 1).flatten(1)
        return self.classifier(features).unflatten(0, squares.shape[:2])


def square_grid(device: torch.device) -> Tensor:
    """`[CROP, CROP, 2]`: evenly spaced (x, y), between -1 and 1."""
    steps = (2 * torch.arange(CROP, device=device) + 1) / CROP - 1
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)


def load_robust_eyes(path: str | Path = ROBUST_WEIGHTS) -> RoomEncoder:
    """The frozen encoder, by default the shipped one."""
    return load_eyes(path, RobustEyes)

"""LangRearrange's vision encoder, a small CNN. `scripts/pretrain_eyes.py` makes its weights."""

from abc import ABC, abstractmethod
from itertools import accumulate
from pathlib import Path
from typing import ClassVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.engine.tensors import Tensors, on_host
from rollhouse.engine.triton_ops import allows_operators, triton_op
from rollhouse.envs.rearrange.world import CATEGORIES, RECEPTACLES, SPOTS
from rollhouse.errors import InputError

WEIGHTS = Path(__file__).with_name("rearrange-eyes.safetensors")
RESOLUTION = 64
_CHANNELS = 32

_SIZES = {
    "present": len(CATEGORIES),  # for each category, whether it shows on the faced receptacle
    "held": 1 + len(CATEGORIES),  # an empty hand, then each category
    "spot": len(SPOTS) + 1,  # each spot, then any start pose
    "open": 1,  # whether there is a door in reach and it is open
    "left": len(RECEPTACLES) + 1,  # each receptacle, then none
    "right": len(RECEPTACLES) + 1,
}
# Where each prediction is in the output.
OUTPUTS = {name: slice(end - _SIZES[name], end) for name, end in zip(_SIZES, accumulate(_SIZES.values()), strict=True)}

# The centres, in pixels, of the 16 by 16 windows in which objects are named. They cover the faced receptacle.
WINDOW_ROWS, WINDOW_COLUMNS = (16, 24, 32, 40), (16, 24, 32, 40, 48)


class RoomEncoder(nn.Module, ABC):
    """uint8 frames `[B, H, W, 3]` to `[B, output_size]`, laid out as `OUTPUTS`. A subclass names the objects."""

    output_size = sum(_SIZES.values())
    file_format: ClassVar[dict[str, str]]
    file_dtype = torch.float32

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, _CHANNELS, 4, stride=4, bias=False)
        self.stem_bias = nn.Parameter(torch.zeros(_CHANNELS))
        self.scene = nn.Sequential(nn.Flatten(), *_layer(_CHANNELS * 64, 64))
        self.spot, self.door = nn.Linear(64, _SIZES["spot"]), nn.Linear(64, 1)

        # One network reads both edges of the frame, the right one from right to left.
        self.edge = nn.Sequential(*_layer(_CHANNELS * 8, 32), nn.Flatten())
        self.beside = nn.Sequential(*_layer(32 * 6 + _SIZES["spot"], 96))
        self.left, self.right = nn.Linear(96, _SIZES["left"]), nn.Linear(96, _SIZES["right"])

    def forward(self, frames: Tensor) -> Tensor:
        if (
            not (frames.dtype == torch.uint8 or frames.is_floating_point())
            or frames.dim() != 4
            or frames.shape[-1] != 3
        ):
            raise InputError(f"the eyes take frames [B, H, W, 3] of 0 to 255, not {frames.dtype} {tuple(frames.shape)}")
        logits = self.logits(frames)
        return torch.cat(
            [
                self.present(logits),
                logits["held"].softmax(-1),
                logits["spot"].softmax(-1),
                logits["open"].sigmoid(),
                logits["left"].softmax(-1),
                logits["right"].softmax(-1),
            ],
            -1,
        )

    @abstractmethod
    def logits(self, frames: Tensor) -> Tensors:
        """Each head before its activation, from pixels of 0 to 255."""

    @abstractmethod
    def present(self, logits: Tensors) -> Tensor:
        """`[B, categories]`, the first of `OUTPUTS`."""

    def read_room(self, frames: Tensor) -> tuple[Tensors, Tensor, Tensor]:
        """The logits of all but the objects, the feature map `[B, 16, 16, C]`, and the scene's summary `[B, 64]`."""
        weight, bias = self.stem.weight.permute(0, 2, 3, 1), self.stem_bias
        as_rendered = frames.dtype == torch.uint8 and frames.shape[1:3] == (RESOLUTION, RESOLUTION)
        frozen = not (weight.requires_grad or bias.requires_grad)
        fused = not on_host(frames) and as_rendered and frozen and allows_operators([weight, bias])
        features, coarse = (_eyes_stem if fused else _stem)(frames, weight, bias)

        scene = self.scene(coarse)
        spot = self.spot(scene)
        edges = self.edge(
            torch.cat([features[:, :12, :4], features[:, :12, -4:].flip(2)]).reshape(-1, 6, 8 * features.shape[-1])
        )
        left, right = self.beside(torch.cat([edges, spot.detach().softmax(-1).repeat(2, 1)], -1)).unflatten(0, (2, -1))
        logits = {"spot": spot, "open": self.door(scene), "left": self.left(left), "right": self.right(right)}
        return logits, features, scene


class Eyes(RoomEncoder):
    """The vision encoder for the fixed looks. It names objects in a grid of windows."""

    file_format = {"format": "rollhouse-eyes", "version": "1"}

    def __init__(self) -> None:
        super().__init__()
        width = 96
        self.window = nn.Conv2d(_CHANNELS, width, 4, stride=2)
        self.position = nn.Parameter(torch.zeros(len(WINDOW_ROWS) * len(WINDOW_COLUMNS), width))
        self.context = nn.Linear(64, width)
        self.namer = nn.Sequential(*_layer(width, width), nn.Linear(width, _SIZES["present"]))
        self.hand = nn.Sequential(nn.Flatten(), *_layer(_CHANNELS * 16, 64), nn.Linear(64, _SIZES["held"]))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def logits(self, frames: Tensor) -> Tensors:
        """`windows` is [B, windows, categories]."""
        room, features, scene = self.read_room(frames)
        windows = self.window(features[:, 2:12, 2:14].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1, 2)
        windows = (windows + self.position).add_(self.context(scene)[:, None]).relu_()
        return {"windows": self.namer(windows), "held": self.hand(features[:, 12:, 6:10]), **room}

    def present(self, logits: Tensors) -> Tensor:
        return logits["windows"].amax(1).sigmoid()


def as_pixels(frames: Tensor) -> Tensor:
    """Floats `[B, 3, RESOLUTION, RESOLUTION]`, resized by area."""
    pixels = frames.float().permute(0, 3, 1, 2)
    is_sized = pixels.shape[2:] == (RESOLUTION, RESOLUTION)
    return pixels if is_sized else functional.adaptive_avg_pool2d(pixels, RESOLUTION)


def _stem(frames: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """The feature map `[B, 16, 16, C]`, and its 2 × 2 average pooling. `weight` is `[C, 4, 4, 3]`."""
    pixels, weight = as_pixels(frames), weight.permute(0, 3, 1, 2)
    # The stem sees (pixels - 128) / 64. Scaling its weights spares two passes over the frames.
    features = functional.conv2d(pixels, weight / 64, bias - 2 * weight.sum((1, 2, 3)), stride=4).relu_()
    return [features.permute(0, 2, 3, 1), functional.avg_pool2d(features, 2).permute(0, 2, 3, 1)]


def _empty_features(frames: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    return [bias.new_empty(frames.shape[0], side, side, bias.shape[0]) for side in (RESOLUTION // 4, RESOLUTION // 8)]


@triton_op("rollhouse.agents.pretrained.eyes_triton:stem", _empty_features, tolerance=0.03)
def _eyes_stem(frames: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    return _stem(frames, weight, bias)


def save_eyes(eyes: RoomEncoder, path: Path) -> None:
    """Write the encoder's weights as safetensors."""
    weights = {name: tensor.to(eyes.file_dtype).contiguous() for name, tensor in eyes.state_dict().items()}
    path.write_bytes(save(weights, eyes.file_format))


def load_eyes(path: str | Path = WEIGHTS, kind: type[RoomEncoder] = Eyes) -> RoomEncoder:
    """The frozen encoder, by default the shipped one."""
    with torch.random.fork_rng(devices=[]):  # its first weights are thrown away, and must not move the global stream
        eyes = kind()
    try:
        with safe_open(path, "pt") as file:
            if file.metadata() != kind.file_format:
                raise InputError(f"{path} has the format {file.metadata()}, and should have {kind.file_format}")
            eyes.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"cannot read the encoder's weights from {path}: {error}") from None
    return eyes.eval().requires_grad_(False)


def _layer(inputs: int, outputs: int) -> tuple[nn.Module, nn.Module]:
    return nn.Linear(inputs, outputs), nn.ReLU()

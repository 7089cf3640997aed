"""The eyes' stem as a Triton kernel, which reads a frame's bytes once. A program makes four rows of cells."""

import triton
import triton.language as tl
from torch import Tensor

from rollhouse.engine.triton_ops import matmul_precision

# Cells along a frame's side, their channels, and the bytes in one row of a cell's patch of 4 by 4 pixels.
SIDE, CHANNELS, RUN = tl.constexpr(16), tl.constexpr(32), tl.constexpr(12)
ROWS = tl.constexpr(4)


def stem(results: list[Tensor], frames: Tensor, weight: Tensor, bias: Tensor) -> None:
    """The Triton form of `eyes._stem`, for uint8 frames `[B, 64, 64, 3]`."""
    _stem[(len(frames) * SIDE.value // ROWS.value,)](frames, weight, bias, *results, matmul_precision(), num_stages=1)


@triton.jit
def _stem(
    frames: tl.tensor, weight: tl.tensor, bias: tl.tensor, cells: tl.tensor, coarse: tl.tensor, PRECISION: tl.constexpr
) -> None:
    band, cell = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS * SIDE)
    byte, channel = tl.arange(0, 16), tl.arange(0, CHANNELS)
    patches = frames + ((band * ROWS + cell // SIDE) * 4 * SIDE + cell % SIDE)[:, None] * RUN + byte[None, :]
    weight += channel[None, :] * 4 * RUN + byte[:, None]
    sums = tl.zeros((ROWS * SIDE, CHANNELS), tl.float32) + tl.load(bias + channel)[None, :]
    for line in range(4):
        pixels = (tl.load(patches + line * SIDE * RUN, byte[None, :] < RUN, 0).to(tl.float32) - 128) / 64
        sums = tl.dot(pixels, tl.load(weight + line * RUN, byte[:, None] < RUN, 0.0), sums, PRECISION)
    sums = tl.maximum(sums, 0.0)
    tl.store(cells + (band * ROWS * SIDE + cell)[:, None] * CHANNELS + channel[None, :], sums)
    pooled = tl.sum(tl.sum(tl.reshape(sums, (ROWS // 2, 2, SIDE // 2, 2, CHANNELS)), 3), 1) / 4
    at = band * (ROWS * SIDE // 4) + tl.arange(0, ROWS * SIDE // 4)
    tl.store(coarse + at[:, None] * CHANNELS + channel[None, :], tl.reshape(pooled, (ROWS * SIDE // 4, CHANNELS)))

"""What the networks' Triton kernels share."""

import triton
import triton.language as tl


def padded(size: int) -> int:
    """The side of a tile that holds `size` entries, and that `tl.dot` takes."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def load_tile(matrix: tl.tensor, rows: tl.tensor, height: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Those rows and columns of a `[height, width]` matrix, with zeros outside it."""
    inside = ((rows >= 0) & (rows < height))[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None] * width + columns[None, :], inside, 0.0)


@triton.jit
def store_tile(
    matrix: tl.tensor, rows: tl.tensor, height: tl.tensor, columns: tl.tensor, width: tl.tensor, tile: tl.tensor
) -> None:
    """The inverse of `load_tile`. Entries outside the matrix are masked."""
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    tl.store(matrix + rows[:, None] * width + columns[None, :], tile, inside)


@triton.jit
def zero_tile(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Float32 zeros of `[len(rows), len(columns)]`."""
    return tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)


@triton.jit
def relu(values: tl.tensor) -> tl.tensor:
    """ReLU that keeps NaNs, which `maximum` would hide."""
    return tl.where(values < 0, 0.0, values)


@triton.jit
def tanh(values: tl.tensor) -> tl.tensor:
    """Near zero by its series, where the usual form cancels."""
    square = values * values
    series = values * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * values) - 1)

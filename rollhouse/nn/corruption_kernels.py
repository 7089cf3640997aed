"""CPU kernels over whole frames, exactly equal to the torch versions in `corruptions`.

`channels` is a tuple as long as a pixel. Numba then knows that length, and vectorises across pixels.
"""

import numpy as np
from numpy.typing import NDArray

from rollhouse.engine.jit import njit
from rollhouse.engine.random import fold_scalar
from rollhouse.engine.tensors import Floats

Bytes = NDArray[np.uint8]
Channels = tuple[int, ...]
DRAW_BITS, GUIDE_BITS = 23, 14
_FULL = np.float32(255)


@njit(inline="always")
def _level(value: np.float32) -> np.uint8:
    return np.uint8(np.int32(np.rint(min(max(value, np.float32(0)), np.float32(1)) * _FULL)))


@njit(error_model="numpy")
def planes_of(frames: Bytes, channels: Channels) -> Floats:
    """From `[B, pixels * C]` bytes to `[B, C, pixels]` floats in [0, 1]."""
    count = len(channels)
    images = np.empty((len(frames), count, frames.shape[1] // count), np.float32)
    for row in range(len(frames)):
        for channel in range(count):
            for pixel in range(images.shape[2]):
                images[row, channel, pixel] = np.float32(frames[row, pixel * count + channel]) / _FULL
    return images


@njit()
def frames_of(images: Floats, channels: Channels) -> Bytes:
    """The inverse of `planes_of`."""
    count = len(channels)
    frames = np.empty((len(images), images.shape[2] * count), np.uint8)
    for row in range(len(images)):
        for pixel in range(images.shape[2]):
            for channel in range(count):
                frames[row, pixel * count + channel] = _level(images[row, channel, pixel])
    return frames


@njit(error_model="numpy")
def blend(frames: Bytes, shade: np.float32, weights: Floats, channels: Channels) -> Bytes:
    """`[B, pixels * C]`, moved towards `shade` by `weights` `[B, pixels]`."""
    count, blended = len(channels), np.empty_like(frames)
    for row in range(len(frames)):
        for pixel in range(weights.shape[1]):
            for channel in range(count):
                value = np.float32(frames[row, pixel * count + channel]) / _FULL
                blended[row, pixel * count + channel] = _level(value + (shade - value) * weights[row, pixel])
    return blended


@njit()
def add_noise(
    frames: Bytes, keys: NDArray[np.int64], edges: NDArray[np.int64], guide: NDArray[np.int16], channels: Channels
) -> Bytes:
    """Add to each value the number of CDF `edges` up to its draw, less 255. `guide` is the search's start index."""
    count, noisy, draws = len(channels), np.empty_like(frames), np.empty(frames.shape[1], np.uint32)
    pixels, moves = frames.shape[1] // count, np.empty(frames.shape[1], np.int16)
    for row in range(len(frames)):
        key = keys[row]
        for index in range(len(draws)):
            draws[index] = np.uint64(fold_scalar(key, index)) >> np.uint64(64 - DRAW_BITS)
        for index in range(len(draws)):
            passed = np.uint64(guide[draws[index] >> np.uint32(DRAW_BITS - GUIDE_BITS)])
            while edges[passed] <= draws[index]:
                passed += np.uint64(1)
            moves[index] = passed
        for pixel in range(pixels):
            for channel in range(count):
                moved = frames[row, pixel * count + channel] + moves[np.uint64(channel * pixels + pixel)] - 255
                noisy[row, pixel * count + channel] = min(max(moved, 0), 255)
    return noisy

"""FSAR's coder: range ANS over stored tables, and the decoder's network, all in integers so that any machine agrees.

A table is a row of cumulative frequencies from 0 to `TOTAL`. No index depends on a stream without being in range.
"""

import numpy as np
from numpy.typing import NDArray

from rollhouse.engine.jit import njit

PRECISION, WORD_BITS = 15, 16
TOTAL, LOWEST_STATE = 1 << PRECISION, 1 << WORD_BITS
# The network's numbers have this many bits after the point. A pixel's mean has `MEAN_BITS`.
POINT, MEAN_BITS, SCALES = 8, 2, 32
ACTIVATION_LIMIT = 2**15

Ints = NDArray[np.int32]
Pixels = NDArray[np.uint8]
Words = NDArray[np.uint16]


@njit(inline="always")
def pushed(state: int, start: int, frequency: int, total: int) -> int:
    """The rANS state after encoding a symbol."""
    return state // frequency * total + start + state % frequency


@njit(inline="always")
def popped(state: int, start: int, frequency: int, total: int) -> int:
    """The rANS state after decoding a symbol."""
    return frequency * (state // total) + state % total - start


@njit(nogil=True)
def write(starts: Ints, frequencies: Ints) -> Words:
    """Encodes the last symbol first, so that reading runs forward."""
    words = np.empty(len(starts) + 2, np.uint16)
    at, state = len(words), np.int64(LOWEST_STATE)
    for index in range(len(starts) - 1, -1, -1):
        frequency = np.int64(frequencies[index])
        if state >= frequency << (2 * WORD_BITS - PRECISION):
            at -= 1
            words[at], state = state & 0xFFFF, state >> WORD_BITS
        state = pushed(state, starts[index], frequency, TOTAL)  # type: ignore[assignment, arg-type]
    words[at - 2], words[at - 1] = state >> WORD_BITS, state & 0xFFFF
    return words[at - 2 :]


@njit(inline="always")
def _read(words: Words, at: int, state: int, table: Ints, likeliest: int) -> tuple[int, int, int]:
    """The next symbol, and the position and state after it."""
    slot, symbol = state & (TOTAL - 1), likeliest
    while table[symbol] > slot:
        symbol -= 1
    while table[symbol + 1] <= slot:
        symbol += 1
    state = popped(state, table[symbol], table[symbol + 1] - table[symbol], TOTAL)
    if state < LOWEST_STATE:
        state, at = (state << WORD_BITS) | (words[at] if at < len(words) else 0), at + 1
    return symbol, at, state


@njit(nogil=True)
def read_rows(words: Words, tables: Ints, symbols: Ints) -> bool:
    """Fills each row of `symbols` under its own table. Returns whether that used up `words` as `write` began them."""
    if len(words) < 2:
        return False
    at, state = 2, (np.int64(words[0]) << WORD_BITS) | words[1]
    for row in range(len(symbols)):
        for column in range(symbols.shape[1]):
            symbols[row, column], at, state = _read(words, at, state, tables[row], tables.shape[1] // 2 - 1)
    return at == len(words) and state == LOWEST_STATE


@njit(nogil=True)
def code_latents(latents: Ints, prior: Ints, starts: Ints, frequencies: Ints, words: Words) -> tuple[int, int]:
    """Under `prior[left, top]`. Without `words` it lists each symbol's range; with them it fills in `latents`."""
    rows, columns = latents.shape
    border, at, state = len(prior) - 1, 2, 0
    if len(words) >= 2:
        state = (np.int64(words[0]) << WORD_BITS) | words[1]
    for y in range(rows):
        for x in range(columns):
            table = prior[latents[y, x - 1] if x else border, latents[y - 1, x] if y else border]
            if len(words):
                latents[y, x], at, state = _read(words, at, state, table, border // 2)
            else:
                symbol = latents[y, x]
                starts[y * columns + x], frequencies[y * columns + x] = table[symbol], table[symbol + 1] - table[symbol]
    return at, state


@njit(nogil=True)
def run_decoder(latents: Ints, taps: Ints, skip: Ints, mix: Ints, out: Ints, out_bias: Ints) -> Ints:
    """`[rows, columns, outputs]`. A convolution over embeddings is a sum of `taps[position, code]`."""
    (rows, columns), width = latents.shape, taps.shape[2]
    outputs = np.empty((rows, columns, out.shape[1]), np.int32)
    near, hidden, total = np.empty(width, np.int32), np.empty(width, np.int32), np.empty(out.shape[1], np.int32)
    for y in range(rows):
        for x in range(columns):
            near[:] = 0
            for tap in range(9):
                row, column = y + tap // 3 - 1, x + tap % 3 - 1
                if 0 <= row < rows and 0 <= column < columns:
                    own = taps[tap, latents[row, column]]
                    for unit in range(width):
                        near[unit] += own[unit]
            _layer(near, mix, skip[latents[y, x]], hidden)
            _layer(hidden, out, out_bias, total)
            for unit in range(len(total)):
                outputs[y, x, unit] = total[unit]
    return outputs


@njit(inline="always")
def _layer(inputs: Ints, weights: Ints, bias: Ints, result: Ints) -> None:
    """A ReLU, and then a linear layer."""
    for unit in range(len(result)):
        result[unit] = bias[unit] << POINT
    for index in range(len(inputs)):
        if inputs[index] > 0:
            value, row = np.int32(min(inputs[index], ACTIVATION_LIMIT)), weights[index]
            for unit in range(len(result)):
                result[unit] += value * row[unit]
    for unit in range(len(result)):
        result[unit] >>= POINT


@njit(nogil=True)
def code_pixels(
    pixels: Pixels,
    outputs: Ints,
    linear: Ints,
    tables: Ints,
    starts: Ints,
    frequencies: Ints,
    words: Words,
    at: int,
    state: int,
) -> None:
    """As `code_latents`, for each value's difference from its mean. `pixels` has a row and a column of zeros first."""
    height, width, channels = pixels.shape[0] - 1, pixels.shape[1] - 1, pixels.shape[2]
    index = 0
    for y in range(height):
        for x in range(width):
            own, corner = outputs[y >> 1, x >> 1], ((y & 1) * 2 + (x & 1)) * 2 * channels
            for channel in range(channels):
                mean, weights = np.int64(own[corner + channel]), linear[channel]
                for other in range(channels):
                    mean += weights[0, other] * pixels[y + 1, x, other] + weights[1, other] * pixels[y, x + 1, other]
                    mean += weights[2, other] * pixels[y, x, other]
                for other in range(channel):
                    mean += weights[3, other] * pixels[y + 1, x + 1, other]
                mean = (mean + (1 << (POINT - MEAN_BITS - 1))) >> (POINT - MEAN_BITS)
                mean = min(max(mean, np.int64(0)), np.int64(255 << MEAN_BITS))
                scale = min(max((own[corner + channels + channel] + (1 << (POINT - 1))) >> POINT, 0), SCALES - 1)
                table, whole = tables[scale, mean & ((1 << MEAN_BITS) - 1)], mean >> MEAN_BITS
                if len(words):
                    symbol, at, state = _read(words, at, state, table, 128)
                    pixels[y + 1, x + 1, channel] = (whole + symbol - 128) & 255
                else:
                    symbol = int((np.int64(pixels[y + 1, x + 1, channel]) - whole + 128) & 255)
                    starts[index], frequencies[index] = table[symbol], table[symbol + 1] - table[symbol]
                    index += 1

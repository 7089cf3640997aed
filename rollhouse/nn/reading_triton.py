"""`reading.py` and `WordHasher` as Triton kernels.

A program reads one text at a time, in chunks of words, and keeps each layer's vectors in planes of its own scratch
memory, with a barrier between writing and reading them. It adds gradients into its own row of partial sums, so the
order of additions is fixed. Loops over data are `while` loops, since the interpreter takes no `range` of a tensor.
"""

from collections import namedtuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollhouse.engine.triton_ops import matmul_precision
from rollhouse.nn import words
from rollhouse.nn.tiles_triton import load_tile, padded, relu, store_tile, zero_tile

Weights = namedtuple("Weights", ["table", "positions", "taps", "biases", "queries"])
# Known when compiling. `width` is the most words of a text, and `tile` is `size`, padded.
Sizes = namedtuple("Sizes", ["width", "size", "tile", "buckets", "positions", "layers", "taps", "slots", "precision"])

CHUNK, SLOT_TILE, SCAN = tl.constexpr(32), tl.constexpr(16), tl.constexpr(256)
BUCKETS, STEM_BYTES, HASHED_BYTES = map(tl.constexpr, (words.BUCKETS, words.STEM_BYTES, words.HASHED_BYTES))
STEM_FACTOR = tl.constexpr(words.STEM_FACTOR)
_FORWARD_PROGRAMS, _BACKWARD_PROGRAMS = 512, 128
_SCRATCH_FLOATS = 2**25


def hash_words(results: list[Tensor], text: Tensor, codes: Tensor) -> None:
    """Launch the kernel of `words._hash_words`, which writes into `results`."""
    capacity, width = text.shape[-1], results[0].shape[-1] // 2
    _hash[(text.numel() // capacity,)](text, codes, results[0], capacity, width, padded(width), num_warps=2)


def read(results: list[Tensor], ids: Tensor, weights: tuple[Tensor, ...]) -> None:
    """Launch the kernel of `reading._read_texts`, which writes into `results`."""
    sizes = _sizes(ids, Weights(*weights))
    scratch = _scratch(ids, sizes, sizes.layers + 1, _FORWARD_PROGRAMS)
    _forward[(len(scratch),)](ids, *ids.shape[:2], Weights(*weights), scratch, results[0], sizes, num_stages=1)


def differentiate(results: list[Tensor], ids: Tensor, weights: tuple[Tensor, ...], upstream: Tensor) -> None:
    """Launch the kernel of `reading._differentiate_reading`, which writes into `results`."""
    sizes = _sizes(ids, Weights(*weights))
    scratch = _scratch(ids, sizes, 2 * sizes.layers + 3, _BACKWARD_PROGRAMS)
    sums = upstream.new_zeros(len(scratch), len(results[0]))
    gradients = Weights(*sums.split([weight.numel() for weight in weights], 1))
    arguments = ids, *ids.shape[:2], Weights(*weights), scratch, upstream, gradients, sums.shape[1], sizes
    _backward[(len(scratch),)](*arguments, num_warps=8, num_stages=1)
    torch.sum(sums, 0, out=results[0])


def _sizes(ids: Tensor, weights: Weights) -> Sizes:
    (buckets, size), (layers, taps) = weights.table.shape, weights.taps.shape[:2]
    counts = buckets, len(weights.positions), layers, taps, len(weights.queries)
    return Sizes(ids.shape[-1] // 2, size, padded(size), *counts, matmul_precision())


def _scratch(ids: Tensor, sizes: Sizes, planes: int, most_programs: int) -> Tensor:
    floats = planes * sizes.width * sizes.size
    programs = min(ids.shape[0] * ids.shape[1], most_programs, max(1, _SCRATCH_FLOATS // floats))
    return ids.new_empty(programs, floats, dtype=torch.float32)


@triton.jit
def _hash(
    text: tl.tensor, codes: tl.tensor, ids: tl.tensor, BYTES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A word's last byte writes its ids, from the running sums there and where the word began."""
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    text, ids = text + row * BYTES + at, ids + row * 2 * WIDTH
    byte = tl.load(text, at < BYTES, 0).to(tl.int32)
    before, after = tl.load(text - 1, (at > 0) & (at < BYTES), 0), tl.load(text + 1, at + 1 < BYTES, 0)
    visible, letter = byte > 32, _is_letter(byte)
    begins, ends = visible & ~(letter & _is_letter(before)), visible & ~(letter & _is_letter(after))
    offset = at - tl.associative_scan(tl.where(begins, at, 0), 0, _larger)
    code = tl.load(codes + tl.minimum(offset, HASHED_BYTES - 1) * 256 + byte) + 1
    word = tl.cumsum(begins.to(tl.int32), 0) - 1
    for stem in tl.static_range(2):
        share = tl.where(offset < STEM_BYTES, code * STEM_FACTOR, 0) if stem else code
        running = tl.cumsum(share.to(tl.int64), 0)
        total = (running - tl.associative_scan(tl.where(begins, running - share, 0), 0, _larger)).to(tl.int32)
        tl.store(ids + 2 * word + stem, tl.where(total > 0, total % (BUCKETS - 1) + 1, 0), ends)
        tl.store(ids + 2 * at + stem, 0, (at > tl.max(word)) & (at < WIDTH))


@triton.jit
def _is_letter(byte: tl.tensor) -> tl.tensor:
    return (((byte | 32) >= 97) & ((byte | 32) <= 122)) | ((byte >= 48) & (byte <= 57)) | (byte > 127)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _forward(
    ids: tl.tensor,
    steps: tl.tensor,
    envs: tl.tensor,
    weights: tl.tuple,
    scratch: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
) -> None:
    row, slots, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SLOT_TILE), tl.arange(0, S.tile)
    scratch += row * (S.layers + 1) * S.width * S.size
    while row < steps * envs:
        end = _end_of_repeats(ids, row, steps, envs, S)
        if end > row:
            text = ids + row * 2 * S.width
            read, _, _ = _read(text, _length(text, S), weights, scratch, S)
            repeat = row
            while repeat < end:
                store_tile(out + repeat * S.slots * S.size, slots, S.slots, columns, S.size, read)
                repeat += envs
        row += tl.num_programs(0)


@triton.jit
def _backward(
    ids: tl.tensor,
    steps: tl.tensor,
    envs: tl.tensor,
    weights: tl.tuple,
    scratch: tl.tensor,
    upstream: tl.tensor,
    gradients: tl.tuple,
    stride: tl.tensor,
    S: tl.constexpr,
) -> None:
    """It reads each text again. The planes after the layers' vectors hold gradients, as `_pass_down` leaves them."""
    row, slots, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SLOT_TILE), tl.arange(0, S.tile)
    own = row * stride
    scratch += row * (2 * S.layers + 3) * S.width * S.size
    while row < steps * envs:
        end = _end_of_repeats(ids, row, steps, envs, S)
        if end > row:
            repeat, wanted = row, zero_tile(slots, columns)
            while repeat < end:
                wanted += load_tile(upstream + repeat * S.slots * S.size, slots, S.slots, columns, S.size)
                repeat += envs
            text = ids + row * 2 * S.width
            length = _length(text, S)
            _differentiate_attention(text, length, weights, scratch, wanted, gradients.queries + own, S)
            for turn in range(S.layers):
                layer = S.layers - 1 - turn
                _differentiate_layer(layer, length, weights, scratch, gradients.taps + own, gradients.biases + own, S)
            _differentiate_embedding(text, length, scratch, gradients.table + own, gradients.positions + own, S)
        row += tl.num_programs(0)


@triton.jit
def _end_of_repeats(ids: tl.tensor, row: tl.tensor, steps: tl.tensor, envs: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The env's first later row with another text; or `row` itself, if it repeats the step before."""
    end = row
    going = ~_repeats(ids, row, steps, envs, S)
    while going:
        end += envs
        going = _repeats(ids, end, steps, envs, S)
    return end


@triton.jit
def _repeats(ids: tl.tensor, row: tl.tensor, steps: tl.tensor, envs: tl.tensor, S: tl.constexpr) -> tl.tensor:
    follows, differences = (row >= envs) & (row < steps * envs), tl.zeros((2 * SCAN,), tl.int32)
    for first in range(0, 2 * S.width, 2 * SCAN):
        at = first + tl.arange(0, 2 * SCAN)
        now, inside = ids + row * 2 * S.width + at, follows & (at < 2 * S.width)
        differences |= (tl.load(now, inside, 0) != tl.load(now - envs * 2 * S.width, inside, 0)).to(tl.int32)
    return follows & (tl.max(differences) == 0)


@triton.jit
def _length(text: tl.tensor, S: tl.constexpr) -> tl.tensor:
    ends = tl.zeros((SCAN,), tl.int32)
    for first in range(0, S.width, SCAN):
        at = first + tl.arange(0, SCAN)
        ends = tl.where(tl.load(text + 2 * at, at < S.width, 0) != 0, at + 1, ends)
    return tl.max(ends)


@triton.jit
def _ids(text: tl.tensor, at: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The ids of these words and of their stems. Those of padding are past the table's end."""
    word, stem = tl.load(text + 2 * at, at < length, 0).to(tl.int32), tl.load(text + 2 * at + 1, at < length, 0)
    return tl.where(word != 0, word, 2**15), tl.where(word != 0, stem.to(tl.int32), 2**15)


@triton.jit
def _embed(text: tl.tensor, at: tl.tensor, length: tl.tensor, table: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """These words' vectors, and a column that says which are real."""
    word, stem = _ids(text, at, length)
    columns = tl.arange(0, S.tile)
    vectors = load_tile(table, word, S.buckets, columns, S.size) + load_tile(table, stem, S.buckets, columns, S.size)
    return vectors, (word < S.buckets)[:, None]


@triton.jit
def _get(scratch: tl.tensor, plane: tl.tensor, at: tl.tensor, length: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return load_tile(scratch + plane * S.width * S.size, at, length, tl.arange(0, S.tile), S.size)


@triton.jit
def _put(
    scratch: tl.tensor, plane: tl.tensor, at: tl.tensor, length: tl.tensor, tile: tl.tensor, S: tl.constexpr
) -> None:
    store_tile(scratch + plane * S.width * S.size, at, length, tl.arange(0, S.tile), S.size, tile)


@triton.jit
def _tap(taps: tl.tensor, layer: tl.tensor, tap: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return taps + (layer * S.taps + tap) * S.size * S.size


@triton.jit
def _read(text: tl.tensor, length: tl.tensor, weights: tl.tuple, scratch: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The slots, and each one's highest score and the sum of its softmax's terms. Plane `i` gets layer `i`'s input."""
    columns, slots = tl.arange(0, S.tile), tl.arange(0, SLOT_TILE)
    tl.debug_barrier()
    first = length * 0
    while first < length:
        at = first + tl.arange(0, CHUNK)
        vectors, real = _embed(text, at, length, weights.table, S)
        vectors += load_tile(weights.positions, tl.minimum(at, S.positions - 1), S.positions, columns, S.size)
        _put(scratch, 0, at, length, tl.where(real, vectors, 0.0), S)
        first += CHUNK
    tl.debug_barrier()

    for layer in range(S.layers):
        first = length * 0
        while first < length:
            at = first + tl.arange(0, CHUNK)
            around = zero_tile(at, columns)
            for tap in range(S.taps):
                weight = load_tile(_tap(weights.taps, layer, tap, S), columns, S.size, columns, S.size)
                shifted = _get(scratch, layer, at + tap - S.taps // 2, length, S)
                around = tl.dot(shifted, tl.trans(weight), around, S.precision)
            around += tl.load(weights.biases + layer * S.size + columns, columns < S.size, 0.0)[None, :]
            added = tl.where((_ids(text, at, length)[0] < S.buckets)[:, None], relu(around), 0.0)
            _put(scratch, layer + 1, at, length, _get(scratch, layer, at, length, S) + added, S)
            first += CHUNK
        tl.debug_barrier()

    queries = load_tile(weights.queries, slots, S.slots, columns, S.size)
    highest, total = tl.full((SLOT_TILE,), -1e30, tl.float32), tl.zeros((SLOT_TILE,), tl.float32)
    first, read = length * 0, zero_tile(slots, columns)
    while first < length:
        at = first + tl.arange(0, CHUNK)
        vectors, real = _embed(text, at, length, weights.table, S)
        scores = tl.dot(_get(scratch, S.layers, at, length, S), tl.trans(queries), None, S.precision)
        higher = tl.maximum(highest, tl.max(tl.where(real, scores, -1e30), 0))
        terms, decay = tl.exp(tl.where(real, scores - higher[None, :], -1e30)), tl.exp(highest - higher)
        read = tl.dot(tl.trans(terms), vectors, read * decay[:, None], S.precision)
        highest, total = higher, total * decay + tl.sum(terms, 0)
        first += CHUNK
    total = tl.where(length > 0, total, 1.0)
    return read / total[:, None], highest, total


@triton.jit
def _pass_down(
    scratch: tl.tensor, layer: tl.tensor, at: tl.tensor, length: tl.tensor, gradient: tl.tensor, S: tl.constexpr
) -> None:
    """Keep the gradient of this layer's input in plane `layers + 1 + layer`."""
    _put(scratch, S.layers + 1 + layer, at, length, gradient, S)


@triton.jit
def _before_relu(scratch: tl.tensor, layer: tl.tensor, at: tl.tensor, length: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The gradient of this layer's convolution."""
    added = _get(scratch, layer + 1, at, length, S) > _get(scratch, layer, at, length, S)
    return tl.where(added, _get(scratch, S.layers + 2 + layer, at, length, S), 0.0)


@triton.jit
def _differentiate_attention(
    text: tl.tensor,
    length: tl.tensor,
    weights: tl.tuple,
    scratch: tl.tensor,
    wanted: tl.tensor,
    queries_grad: tl.tensor,
    S: tl.constexpr,
) -> None:
    """The last plane gets the gradient that reaches the words as the attention's values."""
    read, highest, total = _read(text, length, weights, scratch, S)
    columns, slots = tl.arange(0, S.tile), tl.arange(0, SLOT_TILE)
    queries, mean = load_tile(weights.queries, slots, S.slots, columns, S.size), tl.sum(wanted * read, 1)
    first, summed = length * 0, load_tile(queries_grad, slots, S.slots, columns, S.size)
    while first < length:
        at = first + tl.arange(0, CHUNK)
        vectors, real = _embed(text, at, length, weights.table, S)
        context = _get(scratch, S.layers, at, length, S)
        scores = tl.dot(context, tl.trans(queries), None, S.precision)
        attention = tl.exp(tl.where(real, scores - highest[None, :], -1e30)) / total[None, :]
        scores_grad = attention * (tl.dot(vectors, tl.trans(wanted), None, S.precision) - mean[None, :])
        summed = tl.dot(tl.trans(scores_grad), context, summed, S.precision)
        _pass_down(scratch, S.layers, at, length, tl.dot(scores_grad, queries, None, S.precision), S)
        _put(scratch, 2 * S.layers + 2, at, length, tl.dot(attention, wanted, None, S.precision), S)
        first += CHUNK
    tl.debug_barrier()
    store_tile(queries_grad, slots, S.slots, columns, S.size, summed)


@triton.jit
def _differentiate_layer(
    layer: tl.tensor,
    length: tl.tensor,
    weights: tl.tuple,
    scratch: tl.tensor,
    taps_grad: tl.tensor,
    biases_grad: tl.tensor,
    S: tl.constexpr,
) -> None:
    first, columns = length * 0, tl.arange(0, S.tile)
    while first < length:
        at = first + tl.arange(0, CHUNK)
        own, gradient = _before_relu(scratch, layer, at, length, S), _get(scratch, S.layers + 2 + layer, at, length, S)
        for tap in range(S.taps):
            shift, tap_grad = tap - S.taps // 2, _tap(taps_grad, layer, tap, S)
            weight = load_tile(_tap(weights.taps, layer, tap, S), columns, S.size, columns, S.size)
            gradient = tl.dot(_before_relu(scratch, layer, at - shift, length, S), weight, gradient, S.precision)
            summed = tl.dot(tl.trans(own), _get(scratch, layer, at + shift, length, S), None, S.precision)
            summed += load_tile(tap_grad, columns, S.size, columns, S.size)
            store_tile(tap_grad, columns, S.size, columns, S.size, summed)
        bias_grad = biases_grad + layer * S.size + columns
        tl.store(bias_grad, tl.load(bias_grad, columns < S.size) + tl.sum(own, 0), columns < S.size)
        _pass_down(scratch, layer, at, length, gradient, S)
        tl.debug_barrier()
        first += CHUNK


@triton.jit
def _differentiate_embedding(
    text: tl.tensor, length: tl.tensor, scratch: tl.tensor, table: tl.tensor, positions: tl.tensor, S: tl.constexpr
) -> None:
    first = length * 0
    while first < length:
        at = first + tl.arange(0, CHUNK)
        word, stem = _ids(text, at, length)
        gradient = _get(scratch, S.layers + 1, at, length, S)
        place = tl.where(word < S.buckets, tl.minimum(at, S.positions - 1), S.positions)
        _add_rows(positions, place, S.positions, gradient, S)
        gradient += _get(scratch, 2 * S.layers + 2, at, length, S)
        _add_rows(table, word, S.buckets, gradient, S)
        _add_rows(table, stem, S.buckets, gradient, S)
        first += CHUNK


@triton.jit
def _add_rows(matrix: tl.tensor, rows: tl.tensor, height: tl.tensor, tile: tl.tensor, S: tl.constexpr) -> None:
    """`index_add`. Of the entries that name one row, the first adds the sum of all."""
    same, order, columns = rows[:, None] == rows[None, :], tl.arange(0, CHUNK), tl.arange(0, S.tile)
    rows = tl.where(tl.min(tl.where(same, order[None, :], CHUNK), 1) == order, rows, height)
    summed = tl.dot(same.to(tl.float32), tile, None, S.precision) + load_tile(matrix, rows, height, columns, S.size)
    store_tile(matrix, rows, height, columns, S.size, summed)
    tl.debug_barrier()

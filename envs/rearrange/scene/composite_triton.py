"""`composite` as a Triton kernel. A program blends one block of a frame, for as many layers as any pixel has there."""

import triton
import triton.language as tl
from torch import Tensor

from rollhouse.envs.rearrange.scene import texels, views

START, LEFT, TOP, WIDTH, HEIGHT, MILLIMETRES = map(
    tl.constexpr, (views.START, views.LEFT, views.TOP, views.WIDTH, views.HEIGHT, views.MILLIMETRES)
)
COLUMNS, OVERLAYS, FIRST_DOOR = map(tl.constexpr, (views.COLUMNS, views.OVERLAYS, views.FIRST_DOOR))
CLEAR, CLEAR_BITS, BLOCK = map(tl.constexpr, (texels.CLEAR, texels.CLEAR_BITS, 512))


def composite(
    results: list[Tensor], words: Tensor, starts: Tensor, contents: Tensor, resolution: int, geometry: bool
) -> None:
    """Launch `composite.composite`, into `results`."""
    grid = len(starts), triton.cdiv(resolution**2, BLOCK.value)
    _composite[grid](words[0], words[1], starts, contents, results[0], results[-1], resolution, geometry)


@triton.jit
def _composite(
    colours: tl.tensor,
    shapes: tl.tensor,
    starts: tl.tensor,
    contents: tl.tensor,
    rgb: tl.tensor,
    solids: tl.tensor,
    SIDE: tl.constexpr,
    GEOMETRY: tl.constexpr,
) -> None:
    row, pixel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    view, inside = tl.load(starts + row), pixel < SIDE * SIDE
    layer_map = colours + view + OVERLAYS * COLUMNS + 2 * pixel
    layers = tl.load(layer_map, inside, 0).to(tl.uint32).to(tl.int64)
    layers |= tl.load(layer_map + 1, inside, 0).to(tl.int64) << 32
    room = view + OVERLAYS * COLUMNS + 2 * SIDE * SIDE + pixel
    colour, solid = tl.load(colours + room, inside, 0), tl.load(shapes + room, inside & GEOMETRY, 0)
    while tl.max((layers > 0).to(tl.int32)) > 0:
        overlay = (layers & 255).to(tl.int32)
        sprite = tl.load(contents + row * OVERLAYS + overlay, overlay > 0, 0).to(tl.int32) - 1
        shown, entry = sprite >= 0, colours + view + overlay * COLUMNS
        y = sprite * tl.load(entry + HEIGHT, shown, 0) + pixel // SIDE - tl.load(entry + TOP, shown, 0)
        texel = y * tl.load(entry + WIDTH, shown, 0) + pixel % SIDE - tl.load(entry + LEFT, shown, 0)
        texel += tl.load(entry + START, shown, 0) + tl.where(overlay >= FIRST_DOOR, view, 0)
        over = tl.load(colours + texel, shown, CLEAR << 24)
        red_blue, green = (colour & 0xFF00FF) * (over >> 24), (colour & 0x00FF00) * (over >> 24)
        colour = (over & 0xFFFFFF) + (red_blue >> CLEAR_BITS & 0xFF00FF) + (green >> CLEAR_BITS & 0x00FF00)
        if GEOMETRY:
            shape = tl.load(shapes + texel, shown, 0)
            placed = shape + (tl.load(entry + MILLIMETRES, shown, 0) << 16) + (overlay << 8)
            solid = tl.where(shape & 255 > 0, placed, solid)
        layers >>= 8
    target = row * SIDE * SIDE + pixel
    for channel in tl.static_range(3):
        tl.store(rgb + 3 * target + channel, (colour >> 8 * channel).to(tl.uint8), inside)
    if GEOMETRY:
        tl.store(solids + target, solid, inside)

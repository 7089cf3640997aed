"""`combat.fight` as one Triton kernel, with a program for each env. Tiles are `[unit, other]`, padded with the dead."""

import triton
import triton.language as tl
from torch import Tensor

from rollhouse.envs.teams import units

ARENA, TICK, TICKS = map(tl.constexpr, (units.ARENA, units.TICK, units.TICKS))


def fight(results: list[Tensor], position: Tensor, *given: Tensor) -> None:
    """Launch `combat.fight`, into `results`."""
    rows, count, _ = position.shape
    stats, tile = units.Unit[Tensor](*given[-1]), triton.next_power_of_2(count)
    numbers = stats.damage, stats.reach, stats.radius
    _fight[(rows,)](*results, position, *given[:-1], *numbers, count, tile, num_warps=max(1, tile // 8))


@triton.jit
def _fight(
    new_positions: tl.tensor,
    new_healths: tl.tensor,
    new_cooldowns: tl.tensor,
    positions: tl.tensor,
    healths: tl.tensor,
    cooldowns: tl.tensor,
    aims: tl.tensor,
    strides: tl.tensor,
    reloads: tl.tensor,
    damages: tl.tensor,
    reaches: tl.tensor,
    radii: tl.tensor,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    unit = tl.arange(0, TILE)
    real, at = unit < COUNT, tl.program_id(0).to(tl.int64) * COUNT + unit
    x, y = tl.load(positions + 2 * at, real, 0), tl.load(positions + 2 * at + 1, real, 0)
    stride_x, stride_y = tl.load(strides + 2 * at, real, 0), tl.load(strides + 2 * at + 1, real, 0)
    health, cooldown = tl.load(healths + at, real, 0), tl.load(cooldowns + at, real, 0)
    aim = tl.load(aims + at[:, None] * COUNT + unit[None, :], real[:, None] & real[None, :], 0) != 0
    reloaded, damage = tl.load(reloads + at, real, 0), tl.load(damages + unit, real, 0)
    reach, radius = tl.load(reaches + unit, real, 0), tl.load(radii + unit, real, 0)

    for _ in range(TICKS):
        across, up, distance, both_alive = _pairs(x, y, health)
        shots = aim & both_alive & (distance < reach[:, None]) & (cooldown <= 0)[:, None]
        cooldown = tl.where(tl.max(shots.to(tl.int32), 1) > 0, reloaded, cooldown - TICK)
        x = tl.minimum(tl.maximum(tl.where(health > 0, x + stride_x, x), 0), ARENA)
        y = tl.minimum(tl.maximum(tl.where(health > 0, y + stride_y, y), 0), ARENA)
        health = tl.maximum(health - tl.sum(tl.where(shots, damage[:, None], 0), 0), 0)
        health = tl.where((x <= 0) | (x >= ARENA) | (y <= 0) | (y >= ARENA), 0, health)

        across, up, distance, both_alive = _pairs(x, y, health)
        overlap = tl.where(both_alive, tl.maximum((radius[None, :] + radius[:, None]) / (distance + 1e-6) - 1, 0), 0)
        x -= tl.sum(across * overlap, 1) / 2
        y -= tl.sum(up * overlap, 1) / 2

    tl.store(new_positions + 2 * at, x, real)
    tl.store(new_positions + 2 * at + 1, y, real)
    tl.store(new_healths + at, health, real)
    tl.store(new_cooldowns + at, cooldown, real)


@triton.jit
def _pairs(x: tl.tensor, y: tl.tensor, health: tl.tensor) -> tuple[tl.tensor, ...]:
    """The offset and the distance from each unit to each other, and whether both live."""
    across, up = x[None, :] - x[:, None], y[None, :] - y[:, None]
    return across, up, tl.sqrt(across * across + up * up), (health > 0)[None, :] & (health > 0)[:, None]

"""Skirmish's units, maps and actions. The numbers are those of SMAX (Rutherford et al., arXiv 2311.10090)."""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

ARENA = 32.0
TICKS, TICK = 8, 1 / 16  # a step's ticks, and a tick's seconds
START_RANGE = 2.0

MOVES = ("north", "east", "south", "west", "stop")
HEADINGS = ((0.0, 1.0), (1.0, 0.0), (0.0, -1.0), (-1.0, 0.0), (0.0, 0.0))
STOP, FIRST_ATTACK = 4, 5

KINDS = 6  # SMAX has six, and keeping its one-hot code lets its policies read our observations
OTHER_FEATURES, OWN_FEATURES = 7 + KINDS, 4 + KINDS


class Unit(NamedTuple, Generic[T]):
    """One unit's numbers, or an array of each over all units of a map."""

    kind: T
    health: T
    damage: T
    cooldown: T  # longer than a step, so a unit fires at most once in one
    reach: T
    sight: T
    speed: T
    radius: T


MARINE = Unit[float](kind=0, health=45, damage=9, cooldown=0.61, reach=5, sight=9, speed=3.15, radius=0.375)
STALKER = Unit[float](kind=2, health=160, damage=13, cooldown=1.87, reach=6, sight=10, speed=4.13, radius=0.625)
ZEALOT = Unit[float](kind=3, health=150, damage=8, cooldown=0.86, reach=2, sight=9, speed=3.15, radius=0.5)

# The allies, then the enemies.
MAPS = {
    "3m": ([MARINE] * 3, [MARINE] * 3),
    "2s3z": ([STALKER] * 2 + [ZEALOT] * 3, [STALKER] * 2 + [ZEALOT] * 3),
    "5m_vs_6m": ([MARINE] * 5, [MARINE] * 6),
}

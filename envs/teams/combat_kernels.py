"""Skirmish's rules as numba kernels. A test checks them against `combat.Combat`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.jit import njit
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.teams.units import (
    ARENA,
    FIRST_ATTACK,
    HEADINGS,
    OTHER_FEATURES,
    OWN_FEATURES,
    STOP,
    TICK,
    TICKS,
    Unit,
)

Array = NDArray[Any]
KIND, HEALTH, DAMAGE, COOLDOWN, REACH, SIGHT, SPEED, RADIUS = range(len(Unit._fields))
_HEADINGS = np.array(HEADINGS)
_CHANGING = ("position", "health", "cooldown", "action")

_kernel = njit(error_model="numpy")
# Helpers allocate nothing, and counting references to their arrays would cost more than their work.
_helper = njit(error_model="numpy", _nrt=False)


class HostCombat:
    """The part of `Combat` that runs at every step, for CPU tensors."""

    def __init__(self, allies: Sequence[Unit[float]], enemies: Sequence[Unit[float]]) -> None:
        self._stats = np.array([*allies, *enemies], np.float64), len(allies)

    def advance(self, state: Tensors, actions: Tensor, draws: Tensor) -> tuple[Tensors, Tensor, Tensor, Tensor]:
        after = [array.copy() for array in _arrays(state)]
        given = [state["rally"].numpy(), actions.contiguous().numpy(), draws.numpy()]
        reward, over, won = map(torch.from_numpy, _advance(*self._stats, *after, *given))
        return state | dict(zip(_CHANGING, map(torch.from_numpy, after), strict=True)), reward, over, won

    def observe(self, state: Tensors) -> Tensor:
        return torch.from_numpy(_observe(*self._stats, *_arrays(state)))

    def global_state(self, state: Tensors) -> Tensor:
        return torch.from_numpy(_global_state(*self._stats, *_arrays(state))).flatten(1)

    def legal_actions(self, state: Tensors) -> Tensor:
        return torch.from_numpy(_legal_actions(*self._stats, state["position"].numpy(), state["health"].numpy()))


def _arrays(state: Tensors) -> list[Array]:
    return [state[name].numpy() for name in _CHANGING]


@_helper
def _squared_distance(position: Array, row: int, unit: int, other: int) -> float:
    return (position[row, unit, 0] - position[row, other, 0]) ** 2 + (
        position[row, unit, 1] - position[row, other, 1]
    ) ** 2


@_helper
def _within(position: Array, health: Array, row: int, unit: int, other: int, radius: float) -> bool:
    both_alive = (health[row, unit] > 0) & (health[row, other] > 0)
    return both_alive & (_squared_distance(position, row, unit, other) < radius**2)


@_helper
def _target(allies: int, unit: int, action: int) -> int:
    return allies + action - FIRST_ATTACK if unit < allies else allies - 1 - (action - FIRST_ATTACK)


@_helper
def _script(
    units: Array, allies: int, position: Array, health: Array, rally: Array, row: int, unit: int, last: int, draw: float
) -> int:
    """One living enemy's action."""
    reach, sight = units[unit, REACH], units[unit, SIGHT]
    if last >= FIRST_ATTACK and _within(position, health, row, unit, _target(allies, unit, last), reach):
        return last
    target, visible = -1, 0
    for ally in range(allies):
        visible += _within(position, health, row, unit, ally, sight)
        if _within(position, health, row, unit, ally, reach):
            target, reach = ally, math.sqrt(_squared_distance(position, row, unit, ally))
    if target >= 0:
        return FIRST_ATTACK + allies - 1 - target
    x, y, place = rally[row, unit, 0], rally[row, unit, 1], int(draw * visible)
    for ally in range(allies):
        if _within(position, health, row, unit, ally, sight):
            if place == 0:
                x, y = position[row, ally, 0], position[row, ally, 1]
            place -= 1
    x, y, best = x - position[row, unit, 0], y - position[row, unit, 1], 0
    for move in range(1, STOP):
        if x * _HEADINGS[move, 0] + y * _HEADINGS[move, 1] > x * _HEADINGS[best, 0] + y * _HEADINGS[best, 1]:
            best = move
    return best


@_helper
def _separate(units: Array, position: Array, health: Array, row: int, shift: Array) -> None:
    """`shift` is scratch space, which must be zero and is left so."""
    touched = False
    for unit in range(len(units)):
        for other in range(unit):
            apart = units[unit, RADIUS] + units[other, RADIUS]
            if _within(position, health, row, unit, other, apart):
                touched = True
                overlap = max(apart / (math.sqrt(_squared_distance(position, row, unit, other)) + 1e-6) - 1, 0)
                for axis in range(2):
                    away = (position[row, unit, axis] - position[row, other, axis]) * overlap / 2
                    shift[unit, axis] += away
                    shift[other, axis] -= away
    for unit in range(len(units) * touched):
        for axis in range(2):
            position[row, unit, axis] += shift[unit, axis]
            shift[unit, axis] = 0


@_kernel
def _advance(
    units: Array,
    allies: int,
    position: Array,
    health: Array,
    cooldown: Array,
    action: Array,
    rally: Array,
    actions: Array,
    draws: Array,
) -> tuple[Array, Array, Array]:
    """Changes `position`, `health`, `cooldown` and `action` in place."""
    rows, count = health.shape
    reward, over, won = np.empty((rows, allies), np.float32), np.empty(rows, np.bool_), np.empty(rows, np.bool_)
    damage, shift = np.zeros(count), np.zeros((count, 2))
    for row in range(rows):
        removed = 0.0
        for unit in range(count):
            if health[row, unit] <= 0:
                action[row, unit] = STOP
            elif unit < allies:
                action[row, unit] = actions[row, unit]
            else:
                last, draw = action[row, unit], draws[row, unit]
                action[row, unit] = _script(units, allies, position, health, rally, row, unit, last, draw)
        for _ in range(TICKS):
            for unit in range(count):
                ready = cooldown[row, unit] <= 0
                cooldown[row, unit] -= TICK
                if ready and action[row, unit] >= FIRST_ATTACK:
                    target = _target(allies, unit, action[row, unit])
                    if _within(position, health, row, unit, target, units[unit, REACH]):
                        damage[target] += units[unit, DAMAGE]
                        cooldown[row, unit] = units[unit, COOLDOWN] + TICK * (3.0 * draws[row, count + unit] - 1)
            for unit in range(count):
                move, stride = min(action[row, unit], STOP), units[unit, SPEED] * TICK * (health[row, unit] > 0)
                left = max(health[row, unit] - damage[unit], 0)
                for axis in range(2):
                    place = position[row, unit, axis] + _HEADINGS[move, axis] * stride
                    if not 0 < place < ARENA:
                        place, left = min(max(place, 0), ARENA), 0
                    position[row, unit, axis] = place
                if unit >= allies and left < health[row, unit]:
                    removed += (health[row, unit] - left) / units[unit, HEALTH]
                health[row, unit], damage[unit] = left, 0
            _separate(units, position, health, row, shift)
        survived, beaten = False, True
        for unit in range(count):
            if health[row, unit] > 0:
                survived, beaten = survived or unit < allies, beaten and unit < allies
        over[row], won[row] = beaten or not survived, beaten and survived
        for ally in range(allies):
            reward[row, ally] = removed / (count - allies) + won[row]
    return reward, over, won


@_kernel
def _global_state(units: Array, allies: int, position: Array, health: Array, cooldown: Array, action: Array) -> Array:
    rows, count = health.shape
    features = np.zeros((rows, count, OTHER_FEATURES), np.float32)
    for row in range(rows):
        for unit in range(count):
            if health[row, unit] > 0:
                last, foes = action[row, unit], count - allies if unit < allies else allies
                features[row, unit, 0] = health[row, unit] / units[unit, HEALTH]
                for axis in range(2):
                    features[row, unit, 1 + axis] = min(max(position[row, unit, axis] / ARENA, 0), 1)
                    features[row, unit, 3 + axis] = _HEADINGS[min(last, STOP), axis]
                features[row, unit, 5] = last * (last >= FIRST_ATTACK) / (FIRST_ATTACK - 1 + foes)
                features[row, unit, 6] = min(max(cooldown[row, unit] / units[unit, COOLDOWN], 0), 1)
                features[row, unit, 7 + int(units[unit, KIND])] = 1
    return features


@_kernel
def _observe(units: Array, allies: int, position: Array, health: Array, cooldown: Array, action: Array) -> Array:
    rows, count = health.shape
    features, own = _global_state(units, allies, position, health, cooldown, action), OTHER_FEATURES * (count - 1)
    obs = np.zeros((rows, allies, own + OWN_FEATURES), np.float32)
    for row in range(rows):
        for ally in range(allies):
            sight = units[ally, SIGHT]
            for other in range(count):
                if other != ally and _within(position, health, row, ally, other, sight):
                    at = OTHER_FEATURES * (other - (other > ally))
                    for feature in range(OTHER_FEATURES):
                        obs[row, ally, at + feature] = features[row, other, feature]
                    for axis in range(2):
                        offset = position[row, other, axis] - position[row, ally, axis]
                        obs[row, ally, at + 1 + axis] = offset / sight
            for feature in range(OWN_FEATURES):  # all but the last action's three
                obs[row, ally, own + feature] = features[row, ally, feature + 3 * (feature >= 3)]
    return obs


@_kernel
def _legal_actions(units: Array, allies: int, position: Array, health: Array) -> Array:
    rows, count = health.shape
    legal = np.empty((rows, allies, FIRST_ATTACK + count - allies), np.bool_)
    for row in range(rows):
        for ally in range(allies):
            for move in range(FIRST_ATTACK):
                legal[row, ally, move] = move == STOP or health[row, ally] > 0
            for enemy in range(allies, count):
                in_reach = _within(position, health, row, ally, enemy, units[ally, REACH])
                legal[row, ally, FIRST_ATTACK + enemy - allies] = in_reach
    return legal

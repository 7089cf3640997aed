"""Placing, stepping and sensing off the host, as operators: Triton kernels on CUDA, and the torch forms elsewhere.

An operator takes only tensors and plain values, so a `World` comes as its tables and the arguments of `build_world`.
"""

from typing import Any

import torch
from torch import Tensor

from rollhouse.engine.triton_ops import triton_op
from rollhouse.envs.safe import dynamics, placement, sensors
from rollhouse.envs.safe import world as w

_KERNELS = "rollhouse.envs.safe.kernels_triton"
_TOLERANCE, _FLOAT32_TOLERANCE = 1e-9, 1e-6


def _first_state(keys: Tensor, tables: list[Tensor], *variant: Any) -> list[Tensor]:
    shapes = (w.build_world(*variant).columns,), (len(tables[1]), w.THING_COLUMNS)
    return [keys.new_empty(len(keys), *shape, dtype=torch.float64) for shape in shapes]


def _next_state(robots: Tensor, things: Tensor, *_: Any) -> list[Tensor]:
    return [robots.new_empty(shape) for shape in (robots.shape, things.shape, robots.shape[:1], robots.shape[:1])]


def _observation(robots: Tensor, things: Tensor, tables: list[Tensor], *variant: Any) -> list[Tensor]:
    return [robots.new_empty(len(robots), w.build_world(*variant).sensors, dtype=torch.float32)]


@triton_op(f"{_KERNELS}:place", _first_state, _TOLERANCE)
def safe_place(keys: Tensor, tables: list[Tensor], robot: str, task: str, level: int) -> list[Tensor]:
    """`placement.place`."""
    return [*placement.place(keys, w.build_world(robot, task, level).with_tables(tables))]


@triton_op(f"{_KERNELS}:advance", _next_state, _TOLERANCE)
def safe_advance(
    robots: Tensor,
    things: Tensor,
    actions: Tensor,
    keys: Tensor,
    tables: list[Tensor],
    robot: str,
    task: str,
    level: int,
) -> list[Tensor]:
    """`dynamics.advance`."""
    return [*dynamics.advance(robots, things, actions, keys, w.build_world(robot, task, level).with_tables(tables))]


@triton_op(f"{_KERNELS}:sense", _observation, _FLOAT32_TOLERANCE)
def safe_sense(robots: Tensor, things: Tensor, tables: list[Tensor], robot: str, task: str, level: int) -> list[Tensor]:
    """`sensors.sense`."""
    return [sensors.sense(robots, things, w.build_world(robot, task, level).with_tables(tables))]

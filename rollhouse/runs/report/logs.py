"""A run's rows of metrics as one array for each metric, small enough to hold for many long runs."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Log = NDArray[np.float64]  # [rows, 2]: the step and the value
MAX_ROWS = 4800
WITH_EXPERT = "mixed/"


def is_number(value: Any) -> bool:
    """Whether `value` is a finite int or float."""
    return isinstance(value, int | float) and math.isfinite(value)


def by_metric(rows: Iterable[Mapping[str, Any]]) -> dict[str, Log]:
    """Each metric's finite values. All but evaluation's are downsampled by averaging, to at most `MAX_ROWS`."""
    columns = defaultdict[str, "array[float]"](lambda: array("d"))
    for row in rows:
        step = row["step"]
        # Where an expert takes some of the actions, the episodes of training don't show what has been learned.
        helped = row.get("policy/expert_share")
        for name, value in row.items():
            if isinstance(value, int | float):
                column = columns[name.replace("train/", WITH_EXPERT, 1) if helped else name]
                column.append(step)
                column.append(value)
    logs = {}
    for name in list(columns):
        log = np.frombuffer(columns.pop(name)).reshape(-1, 2)
        if len(log := log[np.isfinite(log).all(1)]):
            logs[name] = log if name.startswith("eval/") else _downsampled(log)
    return logs


def _downsampled(log: Log) -> Log:
    """The last row stays as it is, to say where the run stands."""
    if len(log) <= MAX_ROWS:
        return log
    edges = np.append(np.linspace(0, len(log) - 1, MAX_ROWS).astype(int), len(log))
    return np.add.reduceat(log, edges[:-1]) / np.diff(edges)[:, None]

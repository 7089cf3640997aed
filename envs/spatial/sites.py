"""The real data that a study starts from: a user's table, or one of those inside the libpysal package."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rollhouse.envs.spatial.graph import Array, neighbour_graph
from rollhouse.envs.spatial.spreadsheet import read_columns
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import missing_extra, require

MIN_SITES, MAX_SITES = 30, 50_000
DEFAULT_TABLE = "libpysal:tokyo"
_LARGEST = 1e100  # so that squares stay finite


class _Example(NamedTuple):
    file: str
    treatment: str
    outcome: str
    covariates: tuple[str, ...]  # the first is hidden by default
    coordinates: tuple[str, str] = ("X", "Y")
    per: str | None = None  # what the outcome, a count, is divided by


_EXAMPLES = {
    "libpysal:tokyo": _Example(
        "tokyo/Tokyomortality.csv",
        "UNEMP",
        "db2564",
        ("OWNH", "OCC_TEC", "POP65"),
        ("X_CENTROID", "Y_CENTROID"),
        "eb2564",
    ),
    "libpysal:georgia": _Example(
        "georgia/GData_utm.csv", "PctBach", "PctPov", ("PctBlack", "PctRural", "PctEld", "PctFB")
    ),
    "libpysal:baltim": _Example(
        "baltim/baltim.shp", "AC", "PRICE", ("CITCOU", "AGE", "NROOM", "NBATH", "DWELL", "GAR", "LOTSZ", "SQFT")
    ),
    "libpysal:berlin": _Example(
        "berlin/prenzlauer.zip", "accommodat", "price", ("bedrooms", "bathrooms", "review_sco")
    ),
}


@dataclass(frozen=True)
class Sites:
    """A table's columns, `[sites, ...]`, and its neighbour graph. Equal by content, so fitted models can be cached."""

    names: tuple[str, ...]
    digest: bytes
    treatment: Array = field(compare=False)
    outcome: Array = field(compare=False)
    coordinates: Array = field(compare=False)
    covariates: Array = field(compare=False)
    graph: sparse.csr_array = field(compare=False)


def read_sites(
    table: str | os.PathLike[str],
    treatment: str | None,
    outcome: str | None,
    covariates: Sequence[str] | None,
    coordinates: Sequence[str] | None,
    decimal: str | None,
    neighbours: int | Sequence[Sequence[int]],
) -> Sites:
    """Read and check a CSV file or a `libpysal:NAME` table. The arguments are the env's."""
    if not isinstance(table, str | os.PathLike):
        raise InputError(f"table must be a CSV file's path or libpysal:NAME, not of type {type(table).__name__}")
    table, per = os.fspath(table), None
    if example := _example(table):
        per = None if outcome else example.per
        treatment, outcome = treatment or example.treatment, outcome or example.outcome
        coordinates = example.coordinates if coordinates is None else coordinates
        if covariates is None:
            covariates = [name for name in example.covariates if name not in (treatment, outcome)]
    if treatment is None or outcome is None or covariates is None or coordinates is None:
        raise InputError(f"name the columns of {table} by the arguments treatment, outcome, covariates and coordinates")
    covariates, coordinates = name_list("covariates", covariates), name_list("coordinates", coordinates)
    if len(coordinates) != 2:
        raise InputError(f"coordinates must name 2 columns, not {list(coordinates)}")
    names = [treatment, outcome, *coordinates, *covariates]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"the column {repeated[0]!r} is given twice")

    values = _read_example(example, [*names, per] if per else names) if example else read_columns(table, names, decimal)
    if per:
        values[:, 1] /= values[:, -1]
    if not MIN_SITES <= len(values) <= MAX_SITES:
        raise InputError(f"{table} has {len(values):,} rows of data, and needs from {MIN_SITES} to {MAX_SITES:,}")
    for name, column in zip(names, values.T, strict=False):
        if column.min() == column.max():
            raise InputError(f"in {table}, {name} is {column[0]:g} in every row, so it can't be used")
        if not 1 / _LARGEST < np.abs(column).max() < _LARGEST:
            raise InputError(f"in {table}, {name} reaches {np.abs(column).max():g}; give it in other units")
    graph = neighbour_graph(values[:, 2:4], neighbours)
    digest = hashlib.sha256(values.tobytes() + graph.indptr.tobytes() + graph.indices.tobytes()).digest()
    return Sites(covariates, digest, values[:, 0], values[:, 1], values[:, 2:4], values[:, 4 : len(names)], graph)


def default_hidden(table: str | os.PathLike[str], sites: Sites) -> tuple[str, ...]:
    """The first covariate of a libpysal table, and none of a user's."""
    return sites.names[:1] if _example(os.fspath(table)) else ()


def name_list(argument: str, names: Sequence[str]) -> tuple[str, ...]:
    """`names` as a tuple, or an error that names `argument`."""
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} must be a list of column names, not {names!r}")
    return tuple(names)


def _example(table: str) -> _Example | None:
    if table.startswith("libpysal:") and table not in _EXAMPLES:
        raise unknown_name("table", table, _EXAMPLES)
    return _EXAMPLES.get(table)


def _read_example(example: _Example, names: list[str]) -> Array:
    # By its path: libpysal's own loader is slow to import, and downloads what it doesn't find.
    if (package := find_spec("libpysal")) is None or package.origin is None:
        raise missing_extra("libpysal", "spatial")
    path = Path(package.origin).parent / "examples" / example.file
    if not path.exists():
        raise InputError(f"this version of libpysal has no examples/{example.file}, which 4.14 has")
    if path.suffix == ".csv":
        return read_columns(str(path), names)
    frame = require("geopandas", "spatial").read_file(path, ignore_geometry=True)
    for name in set(names) - set(frame):
        raise unknown_name("column", name, frame)
    return frame[names].to_numpy(np.float64)

"""Named columns of numbers from a CSV file, as spreadsheets save one."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollhouse.errors import InputError, unknown_name
from rollhouse.text_files import read_text

DELIMITERS, MARKS = ",;\t|", ".,"
HEADER_ROWS = 50  # how far down the header may be
_WORKBOOK_STARTS = ("PK\x03\x04", "ÐÏ\x11à")  # a zip file, and Excel's older format
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_SPELLINGS = str.maketrans({"−": "-", "’": "'", "\xa0": " ", "\u202f": " "})
_NUMBERS = {
    mark: re.compile(
        rf"(?P<sign>[-+]?)(?P<whole>\d*|[1-9]\d{{0,2}}(?P<gap>[{other} '])\d{{3}}(?:(?P=gap)\d{{3}})*)"
        rf"(?:[{mark}](?P<part>\d*))?(?P<power>e[-+]?\d+)?(?P<percent> ?%)?",
        re.ASCII,
    )
    for mark, other in zip(MARKS, MARKS[::-1], strict=True)
}


class _Cell(NamedTuple):
    line: int
    column: str
    text: str

    def __str__(self) -> str:
        return (
            f"line {self.line}: {self.column} is {self.text[:40]!r}"
            if self.text
            else f"line {self.line}: {self.column} is empty"
        )


def read_columns(path: str, names: Sequence[str], decimal: str | None = None) -> NDArray[np.float64]:
    """`[rows, names]`. The header is the first row that holds all the names, which also settles the delimiter."""
    text = read_text(path, "table", otherwise="cp1252")  # what Excel's plain "CSV" is on Western Windows
    if text.startswith(_WORKBOOK_STARTS):
        raise InputError(f"{path} is a workbook; save its sheet as CSV")
    try:
        delimiter = _delimiter(text, names)
        cells = list(_cells(_rows(text, delimiter), names))
        values = np.array(_values(cells, decimal, delimiter)).reshape(-1, len(names))
        _refuse_totals(values, cells)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return values


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line that it starts on."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: {error}; is a quote left open?") from None


def _delimiter(text: str, names: Sequence[str]) -> str:
    candidates = []
    for delimiter in DELIMITERS:
        with suppress(InputError):  # under a wrong delimiter, quotes may not pair up
            for _, row in islice(_rows(text, delimiter), HEADER_ROWS):
                if set(names) <= set(row):
                    return delimiter
                candidates.append(row)
    if not candidates:
        raise InputError("the file is empty")
    nearest = max(candidates, key=lambda row: (len(set(names) & set(row)), len(row)))
    missing = next(name for name in names if name not in nearest)
    if same := [cell for cell in nearest if cell.casefold() == missing.casefold()]:
        raise InputError(f"unknown column {missing!r}; did you mean {same[0]!r}?")
    raise unknown_name("column", missing, [cell[:40] for cell in nearest[:50]])


def _cells(rows: Iterator[tuple[int, list[str]]], names: Sequence[str]) -> Iterator[_Cell]:
    line, header = next((line, row) for line, row in rows if set(names) <= set(row))
    for name in names:
        if header.count(name) > 1:
            raise InputError(f"line {line}: {header.count(name)} columns are named {name!r}")
    places = [header.index(name) for name in names]
    for line, row in rows:
        if row == header:  # as when two files are joined
            continue
        if any(row[len(header) :]):
            raise InputError(f"line {line}: {len(row)} cells, under a header of {len(header)}; is a quote missing?")
        if any("\n" in cell and _swallows_rows(cell, header) for cell in row):
            raise InputError(f"line {line}: a quoted cell runs over whole rows; is a quote left open?")
        for name, place in zip(names, places, strict=True):
            yield _Cell(line, name, row[place] if place < len(row) else "")


def _swallows_rows(cell: str, header: Sequence[str]) -> bool:
    return any(cell.count(delimiter) >= len(header) - 1 for delimiter in DELIMITERS)


def _number(text: str, mark: str) -> float | None:
    text = text.casefold().translate(_SPELLINGS)
    if not (match := _NUMBERS[mark].fullmatch(text)) or not (match["whole"] or match["part"]):
        return _WORDS.get(text)
    whole = match["whole"].replace(match["gap"] or " ", "")
    value = float(f"{match['sign']}{whole}.{match['part'] or ''}{match['power'] or ''}")
    return value / (100 if match["percent"] else 1) if math.isfinite(value) else None


def _values(cells: Sequence[_Cell], decimal: str | None, delimiter: str) -> list[float]:
    """Under the one decimal mark that fits every cell."""
    readings: dict[str, list[float]] = {mark: [] for mark in decimal or MARKS}
    settled = f"decimal is {decimal!r}"
    for cell in cells:
        found = {mark: value for mark in readings if (value := _number(cell.text, mark)) is not None}
        if not found and any(_number(cell.text, mark) is not None for mark in MARKS):
            raise InputError(f"{cell}, but {settled}; use one decimal mark throughout")
        if not found:
            raise InputError(f"{cell}, and must be a number; correct it, or delete the row")
        if len(found) < len(readings):
            readings, settled = {mark: readings[mark] for mark in found}, f"on {cell}"
        for mark, value in found.items():
            readings[mark].append(value)
    # Between commas, a point is a decimal point.
    if len(readings) > 1 and (delimiter != "," or any("," in cell.text for cell in cells)):
        for cell, *values in zip(cells, *readings.values(), strict=True):
            if values[0] != values[1]:
                either = f"{min(values):g} or {max(values):g}"
                raise InputError(f"{cell}, which may mean {either}; set the argument decimal to '.' or ','")
    return next(iter(readings.values()))


def _refuse_totals(values: NDArray[np.float64], cells: Sequence[_Cell]) -> None:
    if len(values) > 2 and values[-1].any() and np.allclose(values[-1], values[:-1].sum(0), rtol=1e-3, atol=0):
        raise InputError(f"line {cells[-1].line} holds the totals of the rows above it; delete it")

"""Named columns of numbers from a CSV file, as spreadsheets save one."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollhouse.envs.spatial.summaries import Row, site_rows
from rollhouse.errors import InputError, unknown_name
from rollhouse.text_files import UNICODE, read_text

DELIMITERS, MARKS = ",;\t|", ".,"
HEADER_ROWS = 50  # how far down the header may be
# Excel's plain "CSV" is in the system's code page. Only names and numbers are read, so a wrong one misreads nothing.
_ENCODINGS = [*UNICODE, "cp1252", "latin_1"]
_WORKBOOK_STARTS = ("PK\x03\x04", "ÐÏ\x11à")  # a zip file, and Excel's older format
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_SPELLINGS = str.maketrans({"−": "-", "–": "-", "’": "'", "\xa0": " ", "\u202f": " ", "\u2009": " "})
_SPELLINGS |= {ord(letter) + 0xFEE0: letter for letter in "0123456789.,+-%"}  # their full-width forms
_ACCOUNTANTS_MINUS = re.compile(r"^\(([\d.,' ]+%?)\)$|^([\d.,' ]+)-$")
_NUMBERS = {
    mark: re.compile(
        rf"(?P<sign>[-+]?)(?P<whole>\d*|[1-9]\d{{0,2}}(?P<gap>[{other} '])\d{{3}}(?:(?P=gap)\d{{3}})*)"
        rf"(?:[{mark}](?P<part>\d*))?(?P<power>e[-+]?\d+)?(?P<percent> ?%)?",
        re.ASCII,
    )
    for mark, other in zip(MARKS, MARKS[::-1], strict=True)
}


class _Number(NamedTuple):
    value: float
    rounding: float  # half a unit of its last digit


class _Cell(NamedTuple):
    line: int
    column: str
    text: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.column} is {repr(self.text[:40]) if self.text else 'empty'}"


def read_columns(path: str, names: Sequence[str], decimal: str | None = None) -> NDArray[np.float64]:
    """`[sites, names]`. The header is the first row that holds all the names, which also settles the delimiter."""
    text = read_text(path, "table", _ENCODINGS)
    if text.startswith(_WORKBOOK_STARTS):
        raise InputError(f"{path} is a workbook; save its sheet as CSV")
    try:
        delimiter = _delimiter(text, names)
        rows, places = _body(_rows(text, delimiter), names)
        cells = [_Cell(line, name, row[at]) for line, row in rows for name, at in zip(names, places, strict=True)]
        values, rounding = np.array(_values(cells, decimal, delimiter)).reshape(-1, len(names), 2).transpose(2, 0, 1)
        # Above the numbers may stand a row of units, and below them notes.
        first = int(len(rows) > 1 and np.isnan(values[0]).all() and any(rows[0].cells[at] for at in places))
        end = len(rows) - int(np.isnan(values[::-1]).all(1).argmin()) if rows else 0
        sites = [first + index for index in site_rows(rows[first:end], values[first:end], rounding[first:end])]
        for site, column in np.argwhere(np.isnan(values[sites])):
            cell = cells[sites[site] * len(names) + column]
            raise InputError(f"{cell}, and must be a number; correct it, or delete the row")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return values[sites]


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, each with the line that it starts on."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: {error}; is a quote left open?") from None


def _delimiter(text: str, names: Sequence[str]) -> str:
    candidates = []
    for delimiter in DELIMITERS:
        with suppress(InputError):  # under a wrong delimiter, quotes may not pair up
            for _, row in islice(_rows(text, delimiter), HEADER_ROWS):
                if not _missing(names, row):
                    return delimiter
                candidates.append(row)
    if not candidates:
        raise InputError("the file is empty")
    nearest = max(candidates, key=lambda row: (-len(_missing(names, row)), len(row)))
    raise unknown_name("column", _missing(names, nearest)[0], [cell[:40] for cell in nearest[:50]])


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _missing(names: Sequence[str], row: Sequence[str]) -> list[str]:
    present = set(map(_folded, row))
    return [name for name in names if _folded(name) not in present]


def _body(rows: Iterator[Row], names: Sequence[str]) -> tuple[list[Row], list[int]]:
    """The rows below the header, each at least as long as it, and the place of each name."""
    line, header = next(row for row in rows if not _missing(names, row.cells))
    places: list[int] = []
    body = []
    for name in names:
        alike = [place for place, cell in enumerate(header) if _folded(cell) == _folded(name)]
        found = [place for place in alike if header[place] == name] or alike
        if len(found) > 1:
            raise InputError(f"line {line}: {len(found)} columns are named {name!r}")
        if found[0] in places:
            raise InputError(f"line {line}: {name!r} and {names[places.index(found[0])]!r} name the same column")
        places += found
    for line, row in rows:
        if row == header:  # as when two files are joined
            continue
        if any(row[len(header) :]):
            raise InputError(f"line {line}: {len(row)} cells, under a header of {len(header)}; is a quote missing?")
        if any("\n" in cell and _swallows_rows(cell, header) for cell in row):
            raise InputError(f"line {line}: a quoted cell runs over whole rows; is a quote left open?")
        body.append(Row(line, row + [""] * (len(header) - len(row))))
    return body, places


def _swallows_rows(cell: str, header: Sequence[str]) -> bool:
    return any(cell.count(delimiter) >= len(header) - 1 for delimiter in DELIMITERS)


def _number(text: str, mark: str) -> _Number | None:
    text = _ACCOUNTANTS_MINUS.sub(r"-\1\2", text.casefold().translate(_SPELLINGS))
    if not (match := _NUMBERS[mark].fullmatch(text)) or not (match["whole"] or match["part"]):
        return _Number(_WORDS[text], 0.0) if text in _WORDS else None
    whole, part, power = match["whole"].replace(match["gap"] or " ", ""), match["part"] or "", match["power"] or ""
    value, scale = float(f"{match['sign']}{whole}.{part}{power}"), 100 if match["percent"] else 1
    return _Number(value / scale, float(f".{'0' * len(part)}5{power}") / scale) if math.isfinite(value) else None


def _values(cells: Sequence[_Cell], decimal: str | None, delimiter: str) -> list[_Number]:
    """Under the one decimal mark that fits every number. Any other cell is NaN."""
    readings: dict[str, list[_Number]] = {mark: [] for mark in decimal or MARKS}
    settled = f"decimal is {decimal!r}"
    for cell in cells:
        found = {mark: number for mark in readings if (number := _number(cell.text, mark))}
        if not found and any(_number(cell.text, mark) for mark in MARKS):
            raise InputError(f"{cell}, but {settled}; use one decimal mark throughout")
        found = found or dict.fromkeys(readings, _Number(math.nan, 0.0))
        if len(found) < len(readings):
            readings, settled = {mark: readings[mark] for mark in found}, f"on {cell}"
        for mark, number in found.items():
            readings[mark].append(number)
    # Between commas, a point is a decimal point.
    if len(readings) > 1 and (delimiter != "," or any("," in cell.text for cell in cells)):
        for cell, one, other in zip(cells, *readings.values(), strict=True):
            if abs(one.value - other.value) > 0:
                either = "{:g} or {:g}".format(*sorted([one.value, other.value]))
                raise InputError(f"{cell}, which may mean {either}; set the argument decimal to '.' or ','")
    return next(iter(readings.values()))

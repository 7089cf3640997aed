"""A benchmark's result as Markdown, with each ratio and its aim beside the measurement that it concerns."""

import re
from collections.abc import Mapping
from typing import Any

from benchmarks.harness import figure
from experiments.claims import markdown

Result = Mapping[str, Any]
Grid = dict[str, dict[str, str]]  # a measurement's name, by row and column

# How a benchmark's measurements are named, if they form a grid. Without a column, a measurement is ours.
GRIDS = {
    **dict.fromkeys(("classic", "teams"), r"(?P<row>.* envs)(, (?P<column>.*))?"),
    **dict.fromkeys(("ppo", "hasac"), r"(?P<column>[^,]*), (?P<row>.*)"),
    **dict.fromkeys(("workers", "safe_fidelity"), r"(?P<row>[^,]*), (?P<column>.*)"),
    **dict.fromkeys(("shares", "growth", "launches"), r"(?P<row>.*): (?P<column>.*)"),
}
OURS = ("ours", "rollhouse")
AIMS_IN_PROSE = ("shares", "growth", "launches")  # every row has the same aims, so only a miss is marked


def benchmark_tables(result: Result) -> str:
    hardware = result["hardware"]
    cores = "1 core" if hardware["cores"] == 1 else f"{hardware['cores']} cores"
    tables = [_grid_table(result, grid) for grid in _grids(result)] if result["name"] in GRIDS else [_list(result)]
    return "\n\n".join([f"On {cores}: {hardware['cpu']}, {hardware['instructions']}.", *tables])


def _list(result: Result) -> str:
    measurements, rows = result["measurements"], []
    units = {row.get("unit") for row in measurements.values()}
    shared = units.pop() if len(units) == 1 else None
    for name, row in measurements.items():
        own = [comparison for comparison in result["comparisons"] if _sides(comparison)[0] == name]
        notes = "; ".join(_note(comparison, _sides(comparison)[1]) for comparison in own)
        rows.append([name, _median(row, with_unit=not shared), notes])
    width = 3 if result["comparisons"] else 2
    header = ["Measurement", f"Median ({shared})" if shared else "Median", "Comparison"]
    return markdown(header[:width], [row[:width] for row in rows])


def _grids(result: Result) -> list[Grid]:
    """A row that shares no column with the one above starts another grid."""
    cells: Grid = {}
    for name in result["measurements"]:
        if not (parts := re.fullmatch(GRIDS[result["name"]], name)):
            raise ValueError(f"{name!r} doesn't fit the grid of the {result['name']} benchmark")
        cells.setdefault(parts["row"], {})[parts["column"] or OURS[0]] = name
    grids: list[Grid] = []
    above: set[str] = set()
    for row, names in cells.items():
        if above.isdisjoint(names):
            grids.append({})
        grids[-1][row], above = names, {*names}
    return grids


def _grid_table(result: Result, grid: Grid) -> str:
    """A unit stands once: in the corner, or else by its column or its row, or else in the cell."""
    measurements = result["measurements"]
    ours = {name for names in grid.values() for column, name in names.items() if column in OURS}
    columns = sorted(dict.fromkeys(c for names in grid.values() for c in names), key=lambda c: c not in OURS)

    def unit(names: list[str]) -> str | None:
        units = {measurements[name]["unit"] for name in names if "median" in measurements[name]}
        return units.pop() if len(units) == 1 else None

    def cell(name: str, with_unit: bool) -> str:
        text = _median(measurements[name], with_unit)
        own = [row for row in result["comparisons"] if row["value"] is not None and _subject(row, ours) == name]
        if result["name"] in AIMS_IN_PROSE:
            return f"**{text}**" if any(row["holds"] is False for row in own) else text
        return f"{text} ({'; '.join(map(_note, own))})" if own else text

    corner = unit([name for names in grid.values() for name in names.values()])
    by_column = {c: unit([names[c] for names in grid.values() if c in names]) for c in columns}
    in_header = corner is not None or None not in by_column.values()
    rows = []
    for row, names in grid.items():
        by_row = None if in_header else unit([*names.values()])
        cells = [cell(names[c], not in_header and by_row is None) if c in names else "" for c in columns]
        rows.append([_labelled(row, by_row), *cells])
    header = [_labelled(c, by_column[c]) if in_header and corner is None else c for c in columns]
    return markdown([corner or "", *header], rows)


def _labelled(label: str, unit: str | None) -> str:
    return f"{label} ({unit})" if unit else label


def _sides(comparison: Result) -> tuple[str, str]:
    numerator, _, denominator = comparison["name"].partition(" / ")
    return numerator, denominator


def _subject(comparison: Result, ours: set[str]) -> str:
    """The measurement that a comparison stands beside in a grid: the peer's."""
    numerator, denominator = _sides(comparison)
    return denominator if denominator and numerator in ours else numerator


def _median(row: Result, with_unit: bool) -> str:
    if "median" not in row:
        return "not measured"
    return f"{figure(row['median'])} {row['unit'] if with_unit else ''}".strip()


def _note(comparison: Result, against: str = "") -> str:
    """The ratio, if it is one, and its aim, unless that is to be no slower."""
    if comparison["value"] is None:
        return f"{against}: not measured"
    is_ratio, low, high = bool(_sides(comparison)[1]), comparison["at_least"], comparison["at_most"]
    parts = [f"{figure(comparison['value'])}× {against}".strip()] * is_ratio
    parts += [f"aim ≥{figure(low)}"] if low is not None and not (is_ratio and low == 1 and comparison["holds"]) else []
    parts += [f"aim ≤{figure(high)}"] if high is not None else []
    text = ", ".join(parts)
    return f"**{text}, missed**" if comparison["holds"] is False else text

"""Judge the claims in results/ afresh from their stored values, and rewrite the docs' tables of figures from them.

A table stands between `<!-- table: FILE [PART] -->` and `<!-- end -->`, where FILE is results/FILE.json.
"""

import json
import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.harness import figure
from experiments.claims import claim_cells, markdown, rejudged, result_text
from experiments.methods import METHODS, NEAREST
from reproduce import NAMES

ROOT = Path(__file__).resolve().parent.parent
_BLOCK = re.compile(r"(<!-- table: (\S+)(?: (\S+))? -->\n).*?(<!-- end -->)", re.DOTALL)


def benchmark_table(result: Mapping[str, Any]) -> str:
    hardware = result["hardware"]
    cores = "1 core" if hardware["cores"] == 1 else f"{hardware['cores']} cores"
    machine = f"On {cores}: {hardware['cpu']}, {hardware['instructions']}."
    if all(": " in name for name in result["measurements"]):
        return f"{machine}\n\n{grid(result)}"
    measured = [
        [name, f"{figure(row['median'])} {row['unit']}" if "median" in row else f"not measured: {row['absent']}"]
        for name, row in result["measurements"].items()
    ]
    compared = []
    for row in result["comparisons"]:
        bounds = [
            f"{sign} {figure(row[key])}" for key, sign in (("at_least", "≥"), ("at_most", "≤")) if row[key] is not None
        ]
        value = "not measured" if row["value"] is None else figure(row["value"])
        compared.append([row["name"], value, ", ".join(bounds), {True: "yes", False: "**no**", None: ""}[row["holds"]]])
    tables = [markdown(["Measurement", "Median"], measured)]
    tables += [markdown(["Comparison", "Value", "Aim", "Holds"], compared)] * bool(compared)
    return "\n\n".join([machine, *tables])


def grid(result: Mapping[str, Any]) -> str:
    """For measurements named `row: column`. One that misses its aim is bold."""
    missed = {row["name"].partition(" / ")[0] for row in result["comparisons"] if row["holds"] is False}
    cells: dict[str, dict[str, str]] = {}
    for name, measured in result["measurements"].items():
        row, _, column = name.partition(": ")
        text = figure(measured["median"])
        cells.setdefault(row, {})[f"{column} ({measured['unit']})"] = f"**{text}**" if name in missed else text
    columns = [*next(iter(cells.values()))]
    return markdown(["", *columns], [[row, *map(own.__getitem__, columns)] for row, own in cells.items()])


def stored(name: str) -> dict[str, Any]:
    return json.loads((ROOT / "results" / f"{name}.json").read_text())


def methods_table() -> str:
    """Each method's verdicts. The figures stand on its own page."""
    rows = []
    for name, (title, page, claimed) in METHODS.items():
        result = stored(name)
        parts = [part for part in [result | {"name": result["claim"]}, *result["parts"]] if part["holds"] is not None]
        verdicts = [part["holds"] for part in parts]
        nearest = next(part for part in parts if part["name"].endswith(NEAREST.get(name, "")))
        about, metric, _, aims, holds = claim_cells(nearest)
        ours = f"{about} ({metric})"
        aim = "; ".join(one.partition(":")[0] for one in aims.split("; "))
        rows.append([f"[{title}]({page}.md)", claimed, ours, aim, holds, f"{sum(verdicts)}/{len(verdicts)}"])
    return markdown(["Method", "The paper claims", "Our closest test", "Aim", "Holds", "Tests that hold"], rows)


def with_current_tables(page: str) -> str:
    def fill(block: re.Match[str]) -> str:
        opening, name, part, closing = block.groups()
        if name == "methods":
            return f"{opening}{methods_table()}\n{closing}"
        result = stored(name)
        if name.startswith("benchmark-"):
            table = benchmark_table(result)
        else:
            table = import_module(f"experiments.{name.replace('-', '_')}").tables(result)[part]
        return f"{opening}{table}\n{closing}"

    return _BLOCK.sub(fill, page)


if __name__ == "__main__":
    for name in NAMES:
        (ROOT / "results" / f"{name}.json").write_text(result_text(rejudged(stored(name))))
    for path in sorted((ROOT / "docs").glob("*.md")):
        path.write_text(with_current_tables(path.read_text()))

import json
from importlib import import_module

import checkout
import pytest

RESULTS = [path for path in sorted((checkout.ROOT / "results").glob("benchmark-*.json")) if "-cuda" not in path.name]


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.stem)
def test_every_measurement_and_every_missed_aim_shows(path, monkeypatch):
    monkeypatch.syspath_prepend(checkout.ROOT / "scripts")
    module, result = import_module("benchmark_tables"), json.loads(path.read_text())
    text = module.benchmark_tables(result)
    assert all(module.figure(row["median"]) in text for row in result["measurements"].values() if "median" in row)
    assert text.count("**") == 2 * sum(row["holds"] is False for row in result["comparisons"])

import json
from importlib import import_module

import checkout


def write_run(folder, steps, returns):
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(f'version = 1\nagent = "fedsarsa"\nenv = "car"\nsteps = {steps}\n')
    rows = ({"step": step, "train/return": value, "version": 1} for step, value in returns.items())
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_stored_curve_has_the_finished_seeds_and_outlasts_fewer(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(checkout.ROOT / "scripts")
    curves = import_module("experiments.curves")
    monkeypatch.setattr(curves, "STORED", stored := tmp_path / "curves.json")
    monkeypatch.setattr(curves, "POINTS", 2)
    stored.write_text('{"curves": {}}')
    write_run(tmp_path / "all/car-alone-0-0", 40, {5: 1, 15: 3, 40: 10})
    write_run(tmp_path / "all/car-alone-0-1", 40, {10: 4, 30: 5, 40: 7})
    write_run(tmp_path / "all/car-alone-0-2", 40, {10: 99})
    write_run(tmp_path / "one/car-alone-0-0", 40, {10: 0, 40: 0})
    for runs in ("all", "one"):
        curves.keep_curves("fedsarsa", tmp_path / runs)
        assert [*json.loads(stored.read_text())["curves"].values()] == [{"steps": [20, 40], "seeds": [[2, 10], [4, 6]]}]

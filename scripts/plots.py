"""Draw the docs' plots from the files in results/, for each experiment that has a `plot`."""

import json
from importlib import import_module

from matplotlib.figure import Figure
from reproduce import NAMES, ROOT

if __name__ == "__main__":
    for name in NAMES:
        experiment, path = import_module(f"experiments.{name.replace('-', '_')}"), ROOT / "results" / f"{name}.json"
        if hasattr(experiment, "plot") and path.exists():
            figure = Figure((9, 3.2), layout="constrained")
            experiment.plot(json.loads(path.read_text()), figure)
            figure.savefig(ROOT / "docs" / "images" / f"{name}.png", dpi=100)

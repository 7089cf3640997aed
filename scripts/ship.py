"""Copy a run's latest policy, with its config and metrics, into the package as pretrained:NAME."""

import shutil
from pathlib import Path

import tyro

from rollhouse.agents.configuring import one_run
from rollhouse.agents.loading import copy_policy
from rollhouse.runs.directory import Run
from rollhouse.runs.metrics import METRICS

PRETRAINED = Path(__file__).resolve().parent.parent / "agents" / "pretrained"


def ship(run: Path, name: str, /) -> None:
    """Ship RUN as pretrained:NAME. The name must be new."""
    source, target = one_run(run), Run(PRETRAINED / name)
    copy_policy(source, target)
    shutil.copy(source.path / METRICS, target.path)


if __name__ == "__main__":
    tyro.cli(ship)

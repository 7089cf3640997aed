"""Copy a run's latest policy, with its config and metrics, into the package as pretrained:NAME."""

import shutil
from pathlib import Path

import tyro

from rollhouse.api.config import one_run
from rollhouse.api.loading import copy_policy, read_checkpoint
from rollhouse.runs.directory import Run
from rollhouse.runs.metrics import METRICS

ROOT = Path(__file__).resolve().parent.parent
PRETRAINED, PRIORS = ROOT / "agents" / "pretrained", ROOT / "world_models" / "diffusion"


def ship(run: Path, name: str, /) -> None:
    """Ship RUN as pretrained:NAME. The name must be new."""
    source = one_run(run)
    checkpoint, is_prior = read_checkpoint(source), source.settings["agent"] == "prior"
    target = Run((PRIORS if is_prior else PRETRAINED) / name)
    target.require_unused()
    if is_prior:  # half the bytes; it was trained in less precision than that
        checkpoint.policy = {key: weights.half() for key, weights in checkpoint.policy.items()}
    copy_policy(source, target, checkpoint)
    shutil.copy(source.path / METRICS, target.path)


if __name__ == "__main__":
    tyro.cli(ship)

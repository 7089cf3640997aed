"""`rollhouse fit NAME`: `train`, for a model that is no agent."""

import textwrap

from rollhouse.api.registry import MODELS
from rollhouse.cli import scod
from rollhouse.cli.train import run_command
from rollhouse.errors import InputError, unknown_name

NAMES = (*MODELS, "scod")
_HELP = f"""\
usage: rollhouse fit NAME (--env ID | --run RUN | --dataset ID) [--out RUN]

Fit a model to random play in an env, to the play of a run's policy, or to a Minari dataset.

{textwrap.fill(f"NAME is one of {', '.join(NAMES)}.", 80, break_on_hyphens=False)}

`rollhouse list` says what each is for, and `rollhouse fit NAME --help` lists its settings."""


def main(argv: list[str]) -> None:
    if argv[:1] in (["-h"], ["--help"]):
        print(_HELP)
        return
    if not argv or argv[0].startswith("-"):
        raise InputError(f"name the model first: {', '.join(NAMES)}")
    if argv[0] not in NAMES:
        raise unknown_name("model", argv[0], NAMES)
    if argv[0] in MODELS:
        run_command("fit", argv[0], argv[1:])
    else:
        scod.main(argv[1:])

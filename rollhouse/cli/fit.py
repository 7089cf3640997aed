"""`rollhouse fit NAME`: `train`, for a model that is no agent."""

from rollhouse.agents.registry import MODELS
from rollhouse.cli import handing_over
from rollhouse.cli.train import run_command
from rollhouse.errors import InputError, unknown_name

NAMES = (*MODELS, "scod")
USAGE = f"rollhouse fit NAME (--run RUN | --env ID | --dataset ID) [--out DIR], for a NAME of {', '.join(NAMES)}"


def main(argv: list[str]) -> None:
    if argv[:1] in (["-h"], ["--help"]):
        print(f"usage: {USAGE}\n\n`rollhouse fit NAME --help` lists the settings.")
        return
    if not argv or argv[0].startswith("-"):
        raise InputError(f"name the model first: {USAGE}")
    if argv[0] not in NAMES:
        raise unknown_name("model", argv[0], NAMES)
    if argv[0] in MODELS:
        run_command("fit", argv[0], argv[1:])
    else:
        handing_over.main(argv[1:])

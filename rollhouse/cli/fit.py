"""`rollhouse fit NAME`: `train`, for a world model on its own."""

from rollhouse.agents.registry import MODELS
from rollhouse.cli.train import run_command
from rollhouse.errors import InputError, unknown_name

USAGE = f"rollhouse fit NAME (--run RUN | --env ID | --dataset ID) [--out DIR], for a NAME of {', '.join(MODELS)}"


def main(argv: list[str]) -> None:
    if argv[:1] in (["-h"], ["--help"]):
        print(f"usage: {USAGE}\n\n`rollhouse fit NAME --help` lists the settings.")
        return
    if not argv or argv[0].startswith("-"):
        raise InputError(f"name the model first: {USAGE}")
    if argv[0] not in MODELS:
        raise unknown_name("world model", argv[0], MODELS)
    run_command("fit", argv[0], argv[1:])

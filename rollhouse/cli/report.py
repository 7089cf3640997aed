"""`rollhouse report`."""

import os
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from rollhouse.cli import arguments
from rollhouse.cli.arguments import Json, json_object
from rollhouse.errors import InputError, whole_number
from rollhouse.stored import overwrite, require_writable

_GENERATOR = b'<meta name="generator" content="rollhouse'


def report(
    runs: Annotated[list[str], "RUN [RUN ...]"],
    /,
    out: Annotated[Path | None, "FILE"] = None,
    env_kwargs: Json = "{}",
    episodes: int | None = None,
    clips: int | None = None,
) -> None:
    """Evaluate runs, write one self-contained HTML page about them, and print its path.

    Args:
        runs: Run directories, or pretrained:NAME. Runs that differ only in their seeds are summarised together.
        out: The page; by default, report.html in the first run, or here for pretrained:NAME.
        env_kwargs: Env arguments, which override those of the run's own evaluations key by key. LangRearrange is
            scored on its test split unless they choose other tasks.
        episodes: Episodes for each run, or 0 to skip evaluating; by default, up to 1,000 tasks of a set, or else 100.
        clips: Playable episodes for each config; by default 3, or 9 for a single config with a task set.
    """
    overrides = json_object(env_kwargs, "--env-kwargs")
    if not runs:
        raise InputError("name at least one run")
    whole_number("--episodes", episodes or 0, 0)
    whole_number("--clips", clips or 0, 0)
    from rollhouse.api.registry import PRETRAINED, locate
    from rollhouse.runs.directory import find_runs

    sources = {os.path.normpath(source): find_runs(locate(source)) for source in runs}
    out = out or (Path() if runs[0].startswith(PRETRAINED) else locate(runs[0])) / "report.html"
    try:
        _require_replaceable(require_writable(out))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    from rollhouse.cli.reporting import gather
    from rollhouse.runs.report.page import render

    with redirect_stdout(sys.stderr):  # some simulators print as they load
        groups = gather(sources, overrides, episodes, clips)
    for note in (note for group in groups for note in group.notes):
        warnings.warn("".join(c if c.isprintable() else " " for c in note), stacklevel=1)
    overwrite(out, render(groups).encode(errors="replace"))
    print(out)


def _require_replaceable(out: Path) -> None:
    """Checked before the evaluation, which can take minutes. Only an earlier report, or an empty file, is replaced."""
    if out.exists():
        if not out.is_file():
            raise InputError(f"{out} is not a file; name the page itself with --out")
        with out.open("rb") as file:
            start = file.read(1024)
        if start and _GENERATOR not in start:
            raise InputError(f"{out} exists and is not a report; choose another --out")


def main(argv: list[str]) -> None:
    """Run the command with the flags `argv`."""
    arguments.run("report", report, argv)

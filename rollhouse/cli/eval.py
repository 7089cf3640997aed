"""`rollhouse eval`."""

import ctypes
import dataclasses
import json as json_format
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from rollhouse.cli.arguments import json_object
from rollhouse.errors import InputError
from rollhouse.terminal import table_text

EPISODES_FORMAT_VERSION = 1


def evaluate(
    run: str,
    /,
    env: str | None = None,
    env_kwargs: Annotated[str, tyro.conf.arg(metavar="JSON")] = "{}",
    policy_kwargs: Annotated[str, tyro.conf.arg(metavar="JSON")] = "{}",
    episodes: int | None = None,
    seed: int = 0,
    wrap: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
    sample: bool = False,
    checkpoint: Literal["latest", "best"] = "latest",
    device: str | None = None,
    episodes_out: Path | None = None,
    json: bool = False,
) -> None:
    """Score a policy.

    Args:
        run: A run directory, a hand-over's folder, pretrained:NAME,
            expert[:NAME], random, prompted:MODEL, or your own module:function.
        env: The env; by default, the run's.
        env_kwargs: Env arguments, which override the run's key by key.
        policy_kwargs: Arguments for prompted:MODEL, for your own policy, for a run's planner or search, or for a
            hand-over.
        episodes: How many episodes; by default, each task of a finite set once, or else 100.
        seed: Seeds the episodes and any sampling.
        wrap: A wrapper to add, as NAME[:ARG]. May be repeated.
        sample: Sample actions, instead of taking the most likely.
        checkpoint: Which of the run's checkpoints to score.
        device: A torch device; by default, CUDA where there is one.
        episodes_out: Also write each episode's result to this new file, as JSON lines.
        json: Print one JSON object instead of a table.
    """
    kwargs, options = json_object(env_kwargs, "--env-kwargs"), json_object(policy_kwargs, "--policy-kwargs")
    if episodes_out is not None:
        _require_writable(episodes_out)
    from rollhouse.agents.evaluation import prepare
    from rollhouse.engine.evaluator import ProgressWatcher, run_episodes, summarise

    with (
        _stdout_to_stderr(),
        prepare(run, env, kwargs, wrap, episodes, device, checkpoint, options) as setup,
        ProgressWatcher(setup.episodes) as progress,
    ):
        watchers = [progress, *filter(None, [setup.tally])]
        results = run_episodes(setup.env, setup.policy, setup.episodes, seed, not sample, watchers)
    summary = summarise(results) | ({"planner": setup.planner_counts} if setup.planner_counts else {})
    if setup.tally:
        summary["hand_over_rate"] = setup.tally.rate
    try:
        if episodes_out is not None:
            _write_episodes(episodes_out, [dataclasses.asdict(result) for result in results])
    finally:  # neither a full disk nor a closed pipe loses both forms of the result
        print(json_format.dumps(summary) if json else _table(summary) + _planner_line(setup.planner_counts))


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what simulators and users' policies print, from Python, C or a worker, out of the result."""
    _flush_stdout()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _flush_stdout()
        os.dup2(saved, 1)
        os.close(saved)


def _flush_stdout() -> None:
    sys.stdout.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)  # C would hold what it printed to a pipe until the process ends


def _require_writable(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists; choose another --episodes-out")
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise InputError(f"cannot write {path}: {path.parent} is not a writable directory")


def _write_episodes(path: Path, episodes: list[dict[str, Any]]) -> None:
    from rollhouse.runs.files import replace_atomically

    lines = []
    for episode in episodes:
        row = {"return" if name == "total_reward" else name: v for name, v in episode.items() if v is not None}
        lines.append(json_format.dumps(row | {"version": EPISODES_FORMAT_VERSION}) + "\n")
    try:
        replace_atomically(path, "".join(lines).encode())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _table(summary: dict[str, Any]) -> str:
    splits = summary.get("splits", {})
    groups = [*splits.items(), ("all", summary)] if len(splits) != 1 else list(splits.items())
    rows = [{"split": name} | _cells(part) for name, part in groups]
    columns = [name for name in rows[0] if splits or name != "split"]
    table = table_text(columns, [[row[name] for name in columns] for row in rows])
    return table + (f"\n\nhanded over: {summary['hand_over_rate']:.1%} of steps" if "hand_over_rate" in summary else "")


def _planner_line(counts: dict[str, int]) -> str:
    parts = [f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items()]
    return f"\n\nplanner: {', '.join(parts)}" if parts else ""


def _cells(summary: dict[str, Any]) -> dict[str, str]:
    cells = {"episodes": str(summary["episodes"])}
    if "success_rate" in summary:
        cells["success (95%)"] = "{:6.1%} ({:.1%} to {:.1%})".format(summary["success_rate"], *summary["success_ci"])
    cells["return (95%)"] = "{:.2f} ({:.2f} to {:.2f})".format(summary["return_mean"], *summary["return_ci"])
    cells["length"] = f"{summary['length_mean']:.1f}"
    if "cost_mean" in summary:
        cells["cost"] = f"{summary['cost_mean']:.2f}"
    return cells


def main(argv: list[str]) -> None:
    tyro.cli(evaluate, args=argv, prog="rollhouse eval")

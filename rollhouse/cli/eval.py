"""`rollhouse eval`."""

import ctypes
import dataclasses
import json as json_format
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rollhouse.cli import arguments
from rollhouse.cli.arguments import Checkpoint, File, Json, json_object
from rollhouse.stored import require_new, write_new
from rollhouse.terminal import table_text

EPISODES_FORMAT_VERSION = 1


def evaluate(
    policy: str,
    /,
    env: str | None = None,
    env_kwargs: Json = "{}",
    policy_kwargs: Json = "{}",
    episodes: int | None = None,
    seed: int = 0,
    wrap: tuple[str, ...] = (),
    sample: bool = False,
    checkpoint: Checkpoint = "latest",
    device: str | None = None,
    episodes_out: File = None,
    json: bool = False,
) -> None:
    """Score a policy.

    Args:
        policy: A run directory, a hand-over's folder, pretrained:NAME,
            expert[:NAME], random, prompted:MODEL, or your own module:function.
        env: The env; by default, the run's.
        env_kwargs: Env arguments, which override the run's key by key.
        policy_kwargs: Arguments for prompted:MODEL, for your own policy, for a run's planner or search, or for a
            hand-over.
        episodes: How many episodes; by default, each task of a finite set once, or else 100.
        seed: Seeds the episodes and any sampling.
        episodes_out: Also write each episode's result to this new file, as JSON lines.
    """
    kwargs, options = json_object(env_kwargs, "--env-kwargs"), json_object(policy_kwargs, "--policy-kwargs")
    if episodes_out is not None:
        require_new(episodes_out)
    from rollhouse.agents.evaluation import prepare
    from rollhouse.engine.evaluator import ProgressWatcher, run_episodes, summarise

    with (
        _stdout_to_stderr(),
        prepare(policy, env, kwargs, wrap, episodes, device, checkpoint, options) as setup,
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


def _write_episodes(path: str, episodes: list[dict[str, Any]]) -> None:
    lines = []
    for episode in episodes:
        row = {"return" if name == "total_reward" else name: v for name, v in episode.items() if v is not None}
        lines.append(json_format.dumps(row | {"version": EPISODES_FORMAT_VERSION}) + "\n")
    write_new(path, "".join(lines).encode())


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
    arguments.run("eval", evaluate, argv)

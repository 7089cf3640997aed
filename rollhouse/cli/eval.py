"""`rollhouse eval`."""

import ctypes
import dataclasses
import json as json_format
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

from rollhouse.cli import arguments
from rollhouse.cli.arguments import Checkpoint, File, Json, json_object
from rollhouse.stored import require_new, write_new
from rollhouse.terminal import printable, table_text

if TYPE_CHECKING:
    from rollhouse.api.evaluation import Evaluation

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
        env_kwargs: Env arguments, which override the run's key by key. LangRearrange is scored on its test split
            unless they choose other tasks.
        policy_kwargs: Arguments for prompted:MODEL, for your own policy, for a run's planner or search, or for a
            hand-over.
        episodes: How many episodes; by default, each task of a finite set once, or else 100. Fewer are a
            random sample of the set.
        seed: Seeds the episodes and any sampling.
        episodes_out: Also write each episode's result to this new file, as JSON lines.
    """
    kwargs, options = json_object(env_kwargs, "--env-kwargs"), json_object(policy_kwargs, "--policy-kwargs")
    if episodes_out is not None:
        require_new(episodes_out)
    from rollhouse.api.evaluation import prepare
    from rollhouse.training.evaluator import ProgressCallback, run_episodes, summarise

    with (
        _stdout_to_stderr(),
        prepare(policy, env, kwargs, wrap, episodes, device, checkpoint, options, held_out=True) as setup,
        ProgressCallback(setup.episodes) as progress,
    ):
        callbacks = [progress, *setup.source.callbacks]
        results = run_episodes(setup.env, setup.policy, setup.episodes, seed, not sample, callbacks)
    summary = summarise(results) | setup.source.summary() | ({"split": setup.split} if setup.split else {})
    try:
        if episodes_out is not None:
            _write_episodes(episodes_out, [dataclasses.asdict(result) for result in results])
    finally:  # neither a full disk nor a closed pipe loses both forms of the result
        print(json_format.dumps(summary) if json else "\n\n".join([_table(summary), *_notes(setup)]))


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
    columns = [name for name in rows[-1] if splits or name != "split"]
    return table_text(columns, [[row.get(name, "") for name in columns] for row in rows])


def _notes(setup: "Evaluation") -> list[str]:
    tasks = len(setup.env.task_splits or ())
    facts = [f"split: {setup.split}"] if setup.split else []
    facts += [f"a random {setup.episodes:,} of {tasks:,} tasks"] if setup.episodes < tasks else []
    return [*([printable(", ".join(facts))] if facts else []), *setup.source.notes()]


def _cells(summary: dict[str, Any]) -> dict[str, str]:
    def figure(name: str) -> dict[str, str]:
        if (mean := summary.get(f"{name}_mean")) is None:
            return {}
        low, high = summary.get(f"{name}_ci", (mean, mean))
        return {f"{name} (95%)": f"{mean:.2f}" + (f" ({low:.2f} to {high:.2f})" if low < high else "")}

    cells = {"episodes": str(summary["episodes"])}
    if "success_rate" in summary:
        cells["success (95%)"] = "{:6.1%} ({:.1%} to {:.1%})".format(summary["success_rate"], *summary["success_ci"])
    return cells | figure("score") | figure("return") | {"length": f"{summary['length_mean']:.1f}"} | figure("cost")


def main(argv: list[str]) -> None:
    arguments.run("eval", evaluate, argv)

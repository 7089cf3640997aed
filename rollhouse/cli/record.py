"""`rollhouse record`."""

from typing import Annotated, Literal

import tyro

from rollhouse.cli.arguments import json_object
from rollhouse.errors import InputError

MOST_BY_DEFAULT = 10_000  # tasks; LangRearrange's training split would take about 18 GB


def record(
    source: str,
    /,
    dataset: Annotated[str, tyro.conf.arg(metavar="ID")],
    env: str | None = None,
    env_kwargs: Annotated[str, tyro.conf.arg(metavar="JSON")] = "{}",
    episodes: int | None = None,
    seed: int = 0,
    wrap: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
    sample: bool = False,
    checkpoint: Literal["latest", "best"] = "latest",
    device: str | None = None,
    codec: str = "gzip",
) -> None:
    """Write a policy's episodes as a Minari dataset, under MINARI_DATASETS_PATH.

    Args:
        source: A run directory, pretrained:NAME, expert[:NAME], random, or your own module:function.
        dataset: The id of the new dataset: name-v0 or namespace/name-v0.
        env: The env; by default, the run's.
        env_kwargs: Env arguments, which override the run's key by key.
        episodes: How many episodes; by default, each task of a finite set once, or else 100.
        seed: Seeds the episodes and any sampling.
        wrap: A wrapper to add, as NAME[:ARG]. May be repeated.
        sample: Sample actions, instead of taking the most likely.
        checkpoint: Which of the run's checkpoints acts.
        device: A torch device; by default, CUDA where there is one.
        codec: How images are stored: gzip or none, which Minari reads too; or zstd, png or fsar:DIR.
    """
    kwargs = json_object(env_kwargs, "--env-kwargs")
    from rollhouse.agents.evaluation import prepare
    from rollhouse.data.recorder import Recorder
    from rollhouse.data.writer import free_dataset_path, new_dataset
    from rollhouse.engine.evaluator import ProgressWatcher, run_episodes, summarise

    path = free_dataset_path(dataset)
    with prepare(source, env, kwargs, wrap, episodes, device, checkpoint) as setup:
        if episodes is None and setup.episodes > MOST_BY_DEFAULT:
            raise InputError(f"that would record all {setup.episodes:,} tasks; say how many with --episodes")
        with (
            new_dataset(dataset, setup.env, setup.env_id, setup.env_kwargs, source, codec) as writer,
            ProgressWatcher(setup.episodes) as progress,
        ):
            watchers = [Recorder(writer), progress]
            results = run_episodes(setup.env, setup.policy, setup.episodes, seed, not sample, watchers)
    summary, steps = summarise(results), sum(result.length for result in results)
    success = f", success {summary['success_rate']:.1%}" if "success_rate" in summary else ""
    print(f"wrote {len(results):,} episodes ({steps:,} steps, return {summary['return_mean']:.2f}{success}) to {path}")


def main(argv: list[str]) -> None:
    tyro.cli(record, args=argv, prog="rollhouse record")

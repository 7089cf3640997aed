"""`rollhouse record`."""

from rollhouse.cli import arguments
from rollhouse.cli.arguments import Checkpoint, DatasetId, Json, json_object
from rollhouse.errors import InputError
from rollhouse.terminal import printable

MAX_DEFAULT_EPISODES = 10_000  # LangRearrange's training split would take about 18 GB


def record(
    policy: str,
    /,
    out: DatasetId,
    env: str | None = None,
    env_kwargs: Json = "{}",
    episodes: int | None = None,
    seed: int = 0,
    wrap: tuple[str, ...] = (),
    sample: bool = False,
    checkpoint: Checkpoint = "latest",
    device: str | None = None,
    codec: str = "gzip",
    policy_kwargs: Json = "{}",
) -> None:
    """Write a policy's episodes as a Minari dataset, under MINARI_DATASETS_PATH.

    Args:
        policy: A run directory, pretrained:NAME, expert[:NAME], random, prompted:MODEL, or your own module:function.
        out: The id of the new dataset: name-v0 or namespace/name-v0.
        env: The env; by default, the run's.
        env_kwargs: Env arguments, which override the run's key by key.
        episodes: How many episodes; by default, each task of a finite set once, or else 100.
        seed: The random seed of the episodes and of any sampled actions.
        codec: How images are stored: gzip or none, which Minari reads too; or zstd, png or fsar:DIR.
        policy_kwargs: The policy's arguments, as for `rollhouse eval`.
    """
    kwargs, options = json_object(env_kwargs, "--env-kwargs"), json_object(policy_kwargs, "--policy-kwargs")
    from rollhouse.api.evaluation import prepare
    from rollhouse.data.writer import free_dataset_path, new_dataset
    from rollhouse.training.evaluator import ProgressCallback, run_episodes, summarise
    from rollhouse.training.recorder import Recorder

    path = free_dataset_path(out)
    with prepare(policy, env, kwargs, wrap, episodes, device, checkpoint, options, own_reward=False) as setup:
        if episodes is None and setup.episodes > MAX_DEFAULT_EPISODES:
            raise InputError(f"that would record all {setup.episodes:,} tasks; say how many with --episodes")
        with (
            new_dataset(out, setup.env, setup.env_id, setup.env_kwargs, policy, codec) as writer,
            ProgressCallback(setup.episodes) as progress,
        ):
            callbacks = [Recorder(writer), progress]
            results = run_episodes(setup.env, setup.policy, setup.episodes, seed, not sample, callbacks)
    summary, steps = summarise(results), sum(result.length for result in results)
    success = f", success {summary['success_rate']:.1%}" if "success_rate" in summary else ""
    split = f" of {setup.split}" if setup.split else ""
    scores = f"return {summary['return_mean']:.2f}{success}"
    print(printable(f"wrote {len(results):,} episodes{split} ({steps:,} steps, {scores}) to {path}"))


def main(argv: list[str]) -> None:
    """Run the command with the flags `argv`."""
    arguments.run("record", record, argv)

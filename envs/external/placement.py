"""Decides where a batch of outside envs runs, and starts it there. The results are the same in either place."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from rollhouse.engine.spaces import Arrays
from rollhouse.envs.external.builder import EnvBuilder
from rollhouse.envs.external.local import LocalRunner
from rollhouse.envs.external.profile import Profile
from rollhouse.errors import InputError

if TYPE_CHECKING:  # it imports POSIX modules
    from rollhouse.envs.external.pool import WorkerPool

# A worker pays off once its share of a step costs several times the round trip to it.
_MIN_SECONDS_PER_ENV, _MIN_SECONDS_PER_WORKER = 30e-6, 250e-6


def start_runner(
    builder: EnvBuilder, num_envs: int, seed: int, workers: int | None, timeout: float, at_most: bool
) -> tuple["LocalRunner | WorkerPool", Profile, Arrays]:
    """Probe the env and build the batch. With `workers=None`, the probe's step time chooses the number.

    An exclusive env gets a worker to itself. If `num_envs` is only `at_most`, there are as few of those as `workers`.
    """
    if builder.needs_worker:
        if workers == 0:
            raise InputError(f"{builder.name} runs only in workers, so workers must be at least 1")
        workers = workers or usable_cores()
    elif builder.has_threads:
        workers = workers or 0
    elif builder.is_exclusive and workers is None:
        workers = 1
    runner = _pool(builder, num_envs, workers, timeout) if workers else LocalRunner(builder, timeout)
    try:
        profile = runner.probe(seed)
        if profile.is_exclusive:
            wanted = num_envs = min(num_envs, workers or 1) if at_most else num_envs
            if not isinstance(runner, LocalRunner):
                runner.spread(num_envs, wanted)
        else:
            wanted = worthwhile_workers(profile.seconds_per_step, num_envs, usable_cores())
        if workers is None and wanted:
            with contextlib.suppress(InputError):  # an env that can't be sent stays here
                local, runner = runner, _pool(builder, num_envs, wanted, timeout)
                local.close()
        return runner, profile, runner.build(profile, num_envs)
    except BaseException:
        runner.close()
        raise


def worthwhile_workers(seconds_per_step: float, num_envs: int, cores: int) -> int:
    """How many workers would speed up a batch, or 0 if none would."""
    workers = min(cores, num_envs, int(seconds_per_step * num_envs / _MIN_SECONDS_PER_WORKER))
    return workers if workers > 1 and seconds_per_step >= _MIN_SECONDS_PER_ENV else 0


def usable_cores() -> int:
    """This process's share of the cores, within a container's quota and among the ranks that `torchrun` started."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(allowed) // int(period))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _pool(builder: EnvBuilder, num_envs: int, workers: int, timeout: float) -> "WorkerPool":
    if os.name != "posix":
        raise InputError("workers need Linux or macOS; use workers=0")
    from rollhouse.envs.external.pool import WorkerPool

    return WorkerPool(builder, num_envs, min(workers, num_envs), timeout)

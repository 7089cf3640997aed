"""The small policy by which the data tools are compared: the compact network, on the symbolic view."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments.claims import Recipe
from experiments.rearranging import ENV, play, successes
from rollhouse.envs.rearrange import save_tasks
from rollhouse.envs.rearrange.tasks.task import Task

SYMBOLIC = {"rgb": False, "symbolic": True}
ROLLOUT = 128 * 32


def task_file(path: Path, tasks: Sequence[Task]) -> str:
    if not path.exists():
        save_tasks(tasks, path)
    return str(path)


def clone(out: Path, seed: int, rollouts: int, env_kwargs: dict[str, Any], **more: Any) -> Path:
    """24 gradient steps on 256 env steps for each of the `rollouts`, whatever the data."""
    steps = rollouts * ROLLOUT
    settings = {
        "steps": steps,
        "anneal_steps": steps,
        "handover_steps": steps // 2,
        "max_minutes": 0.0,
        "num_envs": 128,
        "updates": 24,
        "minibatch_size": 256,
        "hidden_sizes": [128],
        "memory_size": 64,
        "text_size": 32,
        "optimizer": "soap",
        "learning_rate": 4e-3,
        "vision": "",
        "eval_episodes": 0,
        "threads": 1,
        "progress": False,
        "env_kwargs": SYMBOLIC | env_kwargs,
    }
    return Recipe("bc", "demo", settings | more).train(ENV, out, seed)


def success_by_split(run: Path | str, env_kwargs: dict[str, Any], seed: int = 0) -> dict[str, float]:
    episodes = play(run, env_kwargs, seed)
    splits = dict.fromkeys(str(episode.split) for episode in episodes)
    return {split: fmean(successes([e for e in episodes if e.split == split])) for split in splits}

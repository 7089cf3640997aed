"""Each agent, trained on a GPU with its default settings, is held to the score that the docs give for a CPU.

An aim is the documented one, or where there is none the low end of the documented interval. `llarp` is left out,
since it needs its language model.
"""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from statistics import fmean
from typing import Any, NamedTuple

from experiments.playing import costs, episodes_of, mean_return, win_rate

import rollhouse
from benchmarks._gpu import corridor_reward, device_settings, no_fallbacks
from benchmarks.harness import Options, Results, clock

MINUTES = 7.0  # of training at most, so that a part ends within ten
SAFE = "rollhouse/SafePointGoal1-v0"


class Task(NamedTuple):
    env: str
    aims: dict[str, float]  # the least return or success, and the most cost
    episodes: int
    settings: dict[str, Any] = {}
    test_kwargs: dict[str, Any] | None = None


PARTS = {
    "ppo": Task("rollhouse/CartPole-v1", {"return": 475}, 100),
    "bc": Task("LangRearrange-v0", {"success": 0.9}, 100, test_kwargs={"split": "new_scenes"}),
    "ppo-lag": Task(SAFE, {"return": 2.8}, 100, {"cost_limit": 4}),
    "safedreamer": Task(SAFE, {"return": 12, "cost": 5}, 100, {"cost_limit": 4}),
    "hasac": Task("rollhouse/Spread-v0", {"return": -11.4}, 1000, {"env_kwargs": {"continuous_actions": True}}),
    "mazero": Task("rollhouse/Skirmish-v0", {"success": 0.8}, 1000),
    "fedsarsa": Task("MountainCar-v0", {"return": -170}, 100, {"num_envs": 10}),
    "motif": Task("rollhouse/Corridor-v0", {"success": 0.9}, 100),
}
SCORES: dict[str, Callable[[Any], float]] = {
    "return": mean_return,
    "success": win_rate,
    "cost": lambda episodes: fmean(costs(episodes)),
}


def run(options: Options) -> Results:
    results, agent, task = Results(options), options.part, PARTS[options.part]
    settings: dict[str, Any] = device_settings(options) | task.settings | {"max_minutes": MINUTES, "eval_episodes": 0}
    settings |= options.pick({}, quick={"steps": 64, "num_envs": 2, "rollout_steps": 4})
    with tempfile.TemporaryDirectory() as out, corridor_reward() if agent == "motif" else nullcontext() as reward:
        start = clock(options.device)
        with no_fallbacks():
            settings |= {"reward": reward} if reward else {}
            run = rollhouse.train(agent, task.env, out=out, **settings)
        results.record("training", [clock(options.device) - start], "s", settings=run.settings)
        results.record("steps", [run.metrics()[-1]["step"]], "steps")
        count = options.pick(task.episodes, quick=1)
        episodes = episodes_of(run.path, count, env_kwargs=task.test_kwargs, device=str(options.device))
    for score, aim in task.aims.items():
        results.record(score, [SCORES[score](episodes)], "per episode", episodes=count)
        results.compare(score, at_least=None if score == "cost" else aim, at_most=aim if score == "cost" else None)
    return results

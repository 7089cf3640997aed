"""Outside simulators in 2 workers, against twice one bare env, Gymnasium's AsyncVectorEnv and EnvPool.

Every contestant takes random actions drawn beforehand, and its resets are timed too.
"""

from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium as gym
import torch

import rollhouse
from benchmarks._stepping import STEPS_PER_CALL, Actions, batch
from benchmarks.harness import Options, Results, Work

WORKERS, NUM_ENVS = 2, 32  # the envs that `ppo`'s preset takes for MuJoCo
# Each simulator's package, id and arguments. nle's default keys take 150 kB a step; most agents read three of them.
SIMULATORS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "Walker2d": ("mujoco", "Walker2d-v5", {}),
    "NetHack": ("nle", "NetHackScore-v0", {}),
    "NetHack with 3 keys": ("nle", "NetHackScore-v0", {"observation_keys": ("glyphs", "blstats", "message")}),
}


def twice_one_env(env: gym.Env[Any, Any], actions: Actions) -> Work:
    """What two cores would give if sharing the work cost nothing."""
    env.reset(seed=0)

    def work() -> float:
        dealt = actions.deal(STEPS_PER_CALL * 10, 1)[:, 0]
        for action in dealt:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return WORKERS * len(dealt)

    return work


def race(results: Results, name: str, env_id: str, kwargs: dict[str, Any]) -> None:
    options = results.options
    num_envs = options.pick(NUM_ENVS, quick=4)
    with ExitStack() as stack:
        bare = stack.enter_context(gym.make(env_id, **kwargs))
        actions = Actions(bare.action_space, options.pick(10_000, quick=100))
        ours, ideal = f"{name}, rollhouse", f"{name}, twice one bare env"
        contestants = {ideal: twice_one_env(bare, actions)}
        # AsyncVectorEnv has a process for each env, so it can match either our processes or our envs.
        asynchronous = {f"{name}, AsyncVectorEnv of {count}": count for count in (WORKERS, num_envs)}
        for label, count in asynchronous.items():
            envs = gym.vector.AsyncVectorEnv([partial(gym.make, env_id, **kwargs)] * count, autoreset_mode="SameStep")
            contestants[label] = batch(stack.enter_context(closing(envs)), count, actions)
        env = stack.enter_context(rollhouse.make(env_id, num_envs, options.device, workers=WORKERS, **kwargs))
        contestants[ours] = batch(env, num_envs, actions, partial(torch.as_tensor, device=options.device))
        peer = f"{name}, EnvPool"
        if results.has_peer(peer, "envpool"):
            envpool = import_module("envpool")
            if env_id in envpool.list_all_envs():
                pool = envpool.make_gymnasium(env_id, num_envs=num_envs, num_threads=WORKERS)
                contestants[peer] = batch(stack.enter_context(closing(pool)), num_envs, actions)
            else:
                results.absent(peer, f"EnvPool has no {env_id}")
        results.race(contestants, "steps/s", seconds=2.0, env=env_id, num_envs=num_envs, workers=WORKERS)
    results.compare(ours, ideal, at_least=0.8)
    for label in asynchronous:
        results.compare(ours, label, at_least=1.0)
    results.compare(ours, peer)


def run(options: Options) -> Results:
    results = Results(options)
    for name, (package, env_id, kwargs) in SIMULATORS.items():
        if results.has_peer(f"{name}, rollhouse", package):
            import_module(package)
            race(results, name, env_id, kwargs)
        else:
            results.compare(f"{name}, rollhouse", at_least=0)  # keeps the benchmark from holding without it
    return results

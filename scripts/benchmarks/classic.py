"""CartPole and Pendulum against EnvPool and Gymnasium's vector envs, under random actions, resets included.

Ours and Gymnasium's take one core. EnvPool is timed with each number of threads, and its best counts.
"""

from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module

import gymnasium as gym
import torch

import rollhouse
from benchmarks._stepping import Actions, batch, sizes
from benchmarks.harness import Options, Results, threads
from rollhouse.envs.external.placement import usable_cores


def run(options: Options) -> Results:
    results = Results(options)
    with threads(1):
        for name in ("CartPole-v1", "Pendulum-v1"):
            for count in sizes(options):
                race(results, name, count)
    return results


def race(results: Results, name: str, count: int) -> None:
    env = rollhouse.make(f"rollhouse/{name}", num_envs=count, device=results.options.device)
    ours, actions = f"{name}, {count} envs", Actions(env.action_space, 10_000)
    with ExitStack() as stack:
        # Gymnasium has CartPole in NumPy, and steps Pendulums in a loop.
        numpy = stack.enter_context(closing(gym.make_vec(name, count)))
        contestants = {
            ours: batch(env, count, actions, partial(torch.as_tensor, device=env.device)),
            f"{ours}, Gymnasium": batch(numpy, count, actions),
        }
        pools = {}
        if results.has_peer(f"{ours}, EnvPool", "envpool"):
            for used in range(1, usable_cores() + 1):
                pool = import_module("envpool").make_gymnasium(name, num_envs=count, num_threads=used)
                pools[f"{ours}, EnvPool on {used}"] = batch(stack.enter_context(closing(pool)), count, actions)
        results.race(contestants | pools, "steps/s", num_envs=count)
    if pools:
        timed = [results.measurements.pop(label) | {"threads": used} for used, label in enumerate(pools, 1)]
        results.measurements[f"{ours}, EnvPool"] = max(timed, key=lambda row: row["median"])
    for peer in ("Gymnasium", "EnvPool"):
        results.compare(ours, f"{ours}, {peer}", at_least=1)

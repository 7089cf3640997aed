"""Native SafePointGoal1 against the real SafetyPointGoal1-v0, each on one core, under random actions."""

from contextlib import ExitStack
from functools import partial

import torch

import rollhouse
from benchmarks._stepping import Actions, batch, sizes
from benchmarks.harness import Options, Results, Work, threads
from rollhouse.engine.env import BatchedEnv

NATIVE, REAL = "rollhouse/SafePointGoal1-v0", "SafetyPointGoal1-v0"


def run(options: Options) -> Results:
    results = Results(options)

    def stepping(env: BatchedEnv) -> Work:
        actions = Actions(env.action_space, options.pick(10_000, quick=100))
        return batch(env, env.num_envs, actions, partial(torch.as_tensor, device=env.device))

    with threads(1), ExitStack() as stack:
        contestants = {
            f"{observation}, {num_envs} envs": stepping(
                rollhouse.make(NATIVE, num_envs, options.device, observation=observation)
            )
            for observation, num_envs in (*(("lidar", size) for size in (*sizes(options), 32)), ("camera", 32))
        }
        if results.has_peer(REAL, "safety_gymnasium"):
            contestants[REAL] = stepping(
                stack.enter_context(rollhouse.make(REAL, options.pick(8, 1), "cpu", workers=1))
            )
        results.race(contestants, "steps/s", seconds=2.0)
    for size in sizes(options):
        results.compare(f"lidar, {size} envs", REAL, at_least=300)
    results.compare("lidar, 32 envs", REAL)
    results.compare("camera, 32 envs", at_least=10_000)
    return results

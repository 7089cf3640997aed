"""LLaRP's acting, with its cache and shared prefixes, against running each env's whole context at every step."""

import torch

import rollhouse
from benchmarks.harness import Options, Results, threads
from rollhouse.agents.bc.agent import BC
from rollhouse.agents.llarp.policy import LanguageModelPolicy
from rollhouse.agents.ppo.agent import PPO
from rollhouse.api.config import configure
from rollhouse.engine.agent import Rollout
from rollhouse.engine.rollout import Collector
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, section
from rollhouse.envs.external.placement import usable_cores

ENV = "LangRearrange-v0"


def run(options: Options) -> Results:
    results, num_envs, steps = Results(options), options.pick(64, 2), options.pick(32, 2)
    with threads(usable_cores()), rollhouse.make(ENV, num_envs, options.device) as env:
        config = configure("llarp", {"env": ENV, "num_envs": num_envs})
        policy = PPO.build_policy(config, EnvSpec.of(env)).to(options.device)
        assert isinstance(policy, LanguageModelPolicy)
        # How much a cache saves depends on how long episodes last: 32 steps early in training, and about 6 at the end,
        # as when the expert acts.
        for name, learner in {"untrained": PPO, "trained": BC}.items():
            rollout = Collector(env, learner(config, policy, env), steps, seed=0).collect()
            contestants = {
                f"{name}, cached": lambda policy=policy, rollout=rollout: replay(policy, rollout, cached=True),
                f"{name}, whole context": lambda policy=policy, rollout=rollout: replay(policy, rollout, cached=False),
            }
            results.race(contestants, "steps/s", seconds=0.0, repeats=1, num_envs=num_envs)
            results.compare(*contestants, at_least=5)
    return results


@torch.no_grad()
def replay(policy: LanguageModelPolicy, rollout: Rollout, cached: bool) -> int:
    """Act on a rollout's stored inputs. Both ways read each instruction afresh; uncached, they do so at every step."""
    horizon, num_envs = rollout["reward"].shape
    inputs, ended = section("input", rollout.fields), rollout["terminated"] | rollout["truncated"]
    memory: Tensors = policy.drop_caches(policy.initial_memory(num_envs, ended.device))
    for step in range(horizon):
        memory = policy({name: values[step] for name, values in inputs.items()}, memory)[2]
        memory = policy.forget(policy.decide(rollout["choice"][step], memory, {}).memory, ended[step])
        if not cached:
            memory = policy.drop_caches(memory)
    return horizon * num_envs

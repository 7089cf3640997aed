"""The diagonal of a policy's Fisher information, over the states that it visits."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.api.config import one_run
from rollhouse.api.evaluation import own_env
from rollhouse.api.loading import load, read_checkpoint
from rollhouse.api.registry import PRETRAINED
from rollhouse.atomic_files import replace_atomically
from rollhouse.engine import random
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.tensors import Tensors, section, tree_map
from rollhouse.errors import InputError
from rollhouse.nn.actions import Categorical
from rollhouse.runs.progress import counted

FILE, VERSION = "fisher.safetensors", 1
ENVS, STEPS, ROLLOUTS, PROBES = 8, 32, 32, 4
TEMPERATURE = 4.0  # a confident policy has a Fisher near 0, however much its choices matter
Source = str | os.PathLike[str]


def actor_critic(source: Source) -> ActorCritic:
    """The run's policy, which must be an `ActorCritic`."""
    if not isinstance(policy := load(source).network, ActorCritic):
        raise InputError(f"{os.fspath(source)} holds no policy of ppo, bc or llarp, and only those have a Fisher here")
    return policy


def rollouts(policy: ActorCritic, env: BatchedEnv, count: int, seed: int = 0) -> Iterator[Tensors]:
    """`[STEPS, N]` of sampled steps at a time, with the memory that each begins from."""
    env.autoreset, env.keep_final = True, False
    step = env.reset(seed=random.derive_seed(seed, "fisher") % 2**30)
    memory = policy.initial_memory(env.num_envs, env.device)
    keys, first = random.bits(torch.tensor(seed, device=env.device), env.num_envs), torch.ones_like(step.done)
    for _ in counted(range(count), "rollouts"):
        memory, rows = policy.drop_caches(memory), []
        start = {f"memory.{name}": part.clone() for name, part in memory.items()}
        with torch.no_grad():
            for _ in range(STEPS):
                decision = policy.act(step, memory, keys := random.fold(keys, -2), greedy=False)
                flags = {"action_mask": step.action_mask, "alive": step.alive, "first": first}
                rows.append(tree_map(torch.clone, decision.record | {k: v for k, v in flags.items() if v is not None}))
                step = env.step(decision.action)
                memory, first = policy.forget(decision.memory, step.done), step.done.clone()
        yield start | {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def outputs_of(policy: ActorCritic, rollout: Tensors) -> tuple[Tensor, Tensor]:
    """The actor's outputs and the critic's features, `[STEPS, N, ...]` each."""
    return policy(section("input", rollout), section("memory", rollout), rollout["first"])[:2]


def probe(policy: ActorCritic, outputs: Tensor, features: Tensor, mask: Tensor | None, key: Tensor) -> Tensor:
    """A number for each step, whose gradient has mean 0 and, squared, that step's Fisher as its mean.

    The steps' draws are independent, so the square of their summed gradient is an unbiased sum of their Fishers.
    """
    head, shape = policy.head, outputs.shape[:-1]
    if isinstance(head, Categorical):  # unlike a sampled action's, this misses no rare action of a confident policy
        roots = ((head.logits(outputs, mask) / TEMPERATURE).log_softmax(-1) / 2).exp()
        score = (2 * roots * random.normal(random.fold(key, 0), roots.numel()).view_as(roots)).sum((-2, -1))
    else:
        keys = random.bits(random.fold(key, 0), shape.numel()).view(shape)
        score = head.score(outputs, mask, head.choose(outputs.detach(), mask, keys, False).detach())[0]
    if policy.central:
        return score
    # A unit Gaussian around the value, for the critic's own weights.
    return score + policy.value(features.detach()) * random.normal(random.fold(key, 1), shape.numel()).view(shape)


def estimate_fisher(policy: ActorCritic, played: Iterator[Tensors]) -> Tensors:
    """The mean over steps, for each trainable weight."""
    trained = {name: weights for name, weights in policy.named_parameters() if weights.requires_grad}
    totals, count = {name: torch.zeros_like(weights) for name, weights in trained.items()}, 0.0
    for index, rollout in enumerate(played):
        outputs, features = outputs_of(policy, rollout)
        alive = rollout.get("alive", torch.ones_like(rollout["first"]))
        for key in random.bits(torch.tensor(index, device=outputs.device), PROBES):
            total = (probe(policy, outputs, features, rollout.get("action_mask"), key) * alive).sum()
            gradients = torch.autograd.grad(total, [*trained.values()], retain_graph=True, materialize_grads=True)
            for squares, gradient in zip(totals.values(), gradients, strict=True):
                squares.addcmul_(gradient, gradient)
            count += int(alive.sum())
    return {name: squares / count for name, squares in totals.items()}


def fisher_of(source: Source) -> Tensors:
    """That of a run's latest policy in its own env. It is kept in the run, so that it needs the env only once."""
    run = one_run(source)
    digest = torch.tensor([*hashlib.sha256(safetensors.torch.save(read_checkpoint(run).policy)).digest()])
    with suppress(OSError, SafetensorError, KeyError):
        stored = safetensors.torch.load((run.path / FILE).read_bytes())
        if stored["version"].equal(torch.tensor(VERSION)) and stored["policy"].equal(digest):
            return section("weights", stored)
    policy = actor_critic(source)
    with own_env(source, ENVS, policy) as env:
        found = estimate_fisher(policy, rollouts(policy, env, ROLLOUTS))
    if not os.fspath(source).startswith(PRETRAINED):
        parts = {f"weights.{name}": part.contiguous() for name, part in found.items()}
        parts |= {"version": torch.tensor(VERSION), "policy": digest}
        with suppress(OSError):  # a run that can't be written to is measured each time
            replace_atomically(run.path / FILE, safetensors.torch.save(parts))
    return found

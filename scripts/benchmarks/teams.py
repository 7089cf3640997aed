"""The team envs against VMAS and JaxMARL, all on one core, under random actions.

Timings cover steps, observations and resets, and leave out compiling and drawing the actions. JaxMARL runs each stretch
of steps as one program (`jit`, `vmap` and `scan`), while ours and VMAS return to Python after every step.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import metadata

import torch
from gymnasium import spaces
from torch import Tensor

import rollhouse
from benchmarks._jax import has_jax_peer, jaxmarl_particles, jaxmarl_smax
from benchmarks._stepping import sizes
from benchmarks.harness import Options, Results, Work, threads
from rollhouse.engine.env import BatchedEnv

STEPS = 25  # an episode of the particle tasks
Peer = Callable[[Tensor], Work]


def run(options: Options) -> Results:
    options.require_cpu()
    results = Results(options)
    with options.pick(one_core(), quick=threads(1)):
        for count in sizes(options):
            for task, scenario, version in (
                ("Spread", "simple_spread", 3),
                ("Reference", "simple_reference", 3),
                ("SpeakerListener", "simple_speaker_listener", 4),
            ):
                jaxmarl = partial(jaxmarl_particles, f"MPE_{scenario}_v{version}")
                race(results, task, count, vmas=partial(vmas_particles, scenario), jaxmarl=jaxmarl)
            race(results, "Skirmish", count, jaxmarl=jaxmarl_smax)
    return results


def race(results: Results, task: str, count: int, **peers: Peer) -> None:
    """Time our env beside the peers that are installed."""
    name, env = f"{task}, {count} envs", rollhouse.make(f"rollhouse/{task}-v0", num_envs=count, device="cpu")
    assert env.team
    generator = torch.Generator().manual_seed(0)
    choices = (spaces.flatdim(space) for space in env.team.action_spaces)
    actions = torch.stack([torch.randint(high, (STEPS, count), generator=generator) for high in choices], -1)
    has: dict[str, Callable[[str, str], bool]] = {"vmas": results.has_peer, "jaxmarl": partial(has_jax_peer, results)}
    present = {f"{name}, {peer}": peer for peer in peers if has[peer](f"{name}, {peer}", peer)}
    contestants = {name: native(env, actions)} | {label: peers[peer](actions) for label, peer in present.items()}
    results.race(contestants, "steps/s", threads=1, num_envs=count)
    for label, peer in present.items():
        results.measurements[label] |= {"version": metadata.version(peer)}
    for peer in peers:
        results.compare(name, f"{name}, {peer}", at_least=2 if (task, peer) == ("Spread", "vmas") else 1)


@contextmanager
def one_core() -> Iterator[int]:
    """JAX sizes its thread pools by the cores that it may use when it starts. Only Linux lets us limit those."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    if cores:
        os.sched_setaffinity(0, {max(cores)})
    try:
        with threads(1) as count:
            yield count
    finally:
        if cores:
            os.sched_setaffinity(0, cores)


def native(env: BatchedEnv, actions: Tensor) -> Work:
    each_step = actions.view(*actions.shape, *env.action_space.shape or ()).unbind()
    env.reset(seed=0)

    def work() -> float:
        for joint_action in each_step:
            env.step(joint_action)
        return STEPS * env.num_envs

    return work


def vmas_particles(scenario: str, actions: Tensor) -> Work:
    import vmas

    env = vmas.make_env(scenario, num_envs=actions.shape[1], continuous_actions=False, seed=0)
    torch.manual_seed(0)
    each_step = [env.get_random_actions() for _ in range(STEPS)]  # its agents have other choices than ours

    @torch.inference_mode()
    def work() -> float:
        env.reset()  # all episodes end together, which spares VMAS its resets of one env at a time
        for joint_action in each_step:
            env.step(list(joint_action))
        return STEPS * env.num_envs

    return work

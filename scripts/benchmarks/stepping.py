"""Native envs on a GPU, beside gymnax and JaxMARL: 16,384 envs under random actions, resets included.

A peer runs 25 steps as one program, and so ours is timed with 25 steps in one CUDA graph. Neither returns the final
observation of an episode. "Called" is a plain `env.step` from Python at each step, with all that `Step` holds.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import rollhouse
from benchmarks._gpu import device_settings, no_fallbacks
from benchmarks._jax import gymnax_classic, has_jax_peer, jaxmarl_particles, jaxmarl_smax
from benchmarks._stepping import Actions
from benchmarks.harness import Options, Results, Work
from rollhouse.engine.capture import captured
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.execution import Execution, executing

STEPS = 25  # an episode of Spread
CALLS_TO_CAPTURE = 6


class Row(NamedTuple):
    env: str
    aim: float  # steps a second on an H100, or a multiple of the peer's
    peer: str = ""
    peers_work: Callable[[Tensor, int], Work] | None = None


ROWS = {
    "LangRearrange": Row("LangRearrange-v0", 20e6),
    "CartPole": Row("rollhouse/CartPole-v1", 2, "gymnax", partial(gymnax_classic, "CartPole-v1")),
    "Spread": Row("rollhouse/Spread-v0", 2, "jaxmarl", partial(jaxmarl_particles, "MPE_simple_spread_v3")),
    "Skirmish": Row("rollhouse/Skirmish-v0", 3, "jaxmarl", jaxmarl_smax),
    "SafePointGoal1": Row("rollhouse/SafePointGoal1-v0", 50e6),
}


def run(options: Options) -> Results:
    results, rehearse = Results(options), device_settings(options)["rehearse"]
    with executing(Execution(compiler=None if rehearse else "inductor", rehearse=rehearse)), no_fallbacks():
        for name, row in ROWS.items():
            race(results, name, row)
    return results


def race(results: Results, name: str, row: Row) -> None:
    options = results.options
    count, stretches = options.pick((16_384, 20), quick=(2, 1))
    graphed, called = (rollhouse.make(row.env, count, options.device) for _ in range(2))
    graphed.keep_final = False
    agents = (len(graphed.team),) if graphed.team else ()
    dealt = torch.from_numpy(Actions(graphed.action_space, 1000).deal(STEPS, count * sum(agents or (1,))))
    actions = dealt.unflatten(1, (count, *agents))
    contestants = {
        name: stepping(graphed, actions, stretches, as_one_graph=True),
        f"{name}, called": stepping(called, actions, stretches, as_one_graph=False),
    }
    against = f"{name}, {row.peer}" if row.peers_work else None
    if row.peers_work and has_jax_peer(results, f"{name}, {row.peer}", row.peer):
        contestants[f"{name}, {row.peer}"] = row.peers_work(actions, stretches)
    results.race(contestants, "steps/s", num_envs=count)
    results.compare(name, against, at_least=row.aim)
    results.compare(f"{name}, called", against)


def stepping(env: BatchedEnv, actions: Tensor, stretches: int, as_one_graph: bool) -> Work:
    plan = [row.to(env.device, copy=True) for row in actions]
    env.reset(seed=0)

    def stretch() -> None:
        for row in plan:
            env.step(row)

    call = captured(stretch, env.device) if as_one_graph else stretch
    for _ in range(CALLS_TO_CAPTURE if as_one_graph else 1):
        call()

    def work() -> float:
        for _ in range(stretches):
            call()
        return stretches * STEPS * env.num_envs

    return work

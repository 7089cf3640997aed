"""`hasac` alone on Pendulum, against the SAC of Stable-Baselines3, Tianshou and TorchRL.

Updates a second are those of whole training, with its acting. Our critics have layer norms, and the peers' have none.
"""

from dataclasses import replace

from benchmarks import _sb3, _tianshou, _torchrl
from benchmarks._referee import Act, Referee, installed, mean_return, ours, race, time_to_target
from benchmarks.harness import Options, Results
from rollhouse.agents.hasac.agent import HASACConfig
from rollhouse.api.config import configure

ENV = "rollhouse/Pendulum-v1"
SOLVED, CHECK_EVERY = -200, 512
# The RL Baselines3 Zoo's settings for Pendulum-v1: Stable-Baselines3's defaults, with a larger step size.
ZOO = HASACConfig(
    env=ENV,
    steps=20_000,
    num_envs=1,
    rollout_steps=1,
    updates=1,
    warmup_steps=100,
    learning_rate=1e-3,
    actor_learning_rate=1e-3,
    temperature_learning_rate=1e-3,
    normalize_observations=False,
)
PEERS = {
    "SB3": (_sb3.sac, "stable_baselines3"),
    "Tianshou": (_tianshou.sac, "tianshou envpool"),
    "TorchRL": (_torchrl.sac, "torchrl"),
}


def solved(referee: Referee, act: Act) -> bool:
    """The greedy policy averages -200 over 100 episodes. It is tried every 512 steps."""
    return referee.passed_a_multiple_of(CHECK_EVERY) and mean_return(ENV, act, referee.steps) >= SOLVED


def run(options: Options) -> Results:
    results, best, soonest = Results(options), {}, {}
    trainers = {"ours": ours("hasac")} | installed(results, PEERS)
    preset = configure("hasac", {"env": ENV, "steps": 40_000}, "cpu")
    assert isinstance(preset, HASACConfig)
    tunings = {"our settings": preset, "the Zoo's settings": ZOO}
    for label, own in tunings.items():
        per_step = own.updates / (own.num_envs * own.rollout_steps)
        plain = replace(own, normalize_observations=False, warmup_steps=min(own.warmup_steps, 512))
        best[label] = race(results, trainers, label, plain, "updates/s", per_step)
        for peer in PEERS:
            results.compare(f"ours, {label}", f"{peer}, {label}", at_least=2 if peer == "SB3" else 1)

    for side, train in trainers.items():
        tuned = {
            label: replace(own, threads=best[label][side], steps=options.pick(own.steps, quick=128))
            for label, own in tunings.items()
            if own is preset or side == "SB3"  # the Zoo's take many times the arithmetic, and are SB3's own
        }
        soonest[side] = time_to_target(results, f"{side}, solved", train, tuned, solved, seeds=3)
    for peer in PEERS:
        results.compare(soonest.get(peer, peer), soonest["ours"], at_least=1)
    return results

"""`ppo` on CartPole against Stable-Baselines3, Tianshou and TorchRL: steps a second, and time to a return of 475."""

import statistics
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import _sb3, _tianshou, _torchrl
from benchmarks._referee import EPISODES, Act, Referee, Trainer, installed, mean_return, ours, race, time_to_target
from benchmarks.harness import Options, Results
from rollhouse.agents.ppo.agent import PPOConfig
from rollhouse.api.config import configure

ENV = "rollhouse/CartPole-v1"
SOLVED, CHECK_EVERY = 475, 2048
PLAIN: dict[str, Any] = {"normalize_observations": False, "normalize_rewards": False}
# The RL Baselines3 Zoo's settings for CartPole-v1. There the step size and the clip range fall to 0 over `steps`.
ZOO = PPOConfig(
    env=ENV,
    steps=100_000,
    num_envs=8,
    rollout_steps=32,
    minibatch_size=256,
    epochs=20,
    gamma=0.98,
    gae_lambda=0.8,
    learning_rate=1e-3,
    anneal_steps=100_000,
    normalize_observations=False,
    normalize_rewards=False,
)
PEERS: dict[str, tuple[Trainer, str]] = {
    "SB3": (_sb3.ppo, "stable_baselines3"),
    "SB3 on our env": (partial(_sb3.ppo, our_env=True), "stable_baselines3"),
    "Tianshou": (_tianshou.ppo, "tianshou envpool"),
    "TorchRL": (_torchrl.ppo, "torchrl"),
}


def solved_in_training(referee: Referee, _: Act) -> bool:
    """The last 100 training episodes average 475."""
    return len(referee.lengths) == EPISODES and statistics.fmean(referee.lengths) >= SOLVED


def solved_in_evaluation(referee: Referee, act: Act) -> bool:
    """The greedy policy averages 475 over 100 episodes. It is tried every 2,048 steps."""
    return referee.passed_a_multiple_of(CHECK_EVERY) and mean_return(ENV, act, referee.steps) >= SOLVED


def run(options: Options) -> Results:
    results = Results(options)
    trainers = {"ours": ours("ppo")} | installed(results, PEERS)
    tunings = {"our settings": configure("ppo", {"env": ENV, "steps": 200_000}, "cpu"), "the Zoo's settings": ZOO}
    best = {label: race(results, trainers, label, replace(own, **PLAIN), "steps/s") for label, own in tunings.items()}
    for label in tunings:
        for peer in PEERS:
            results.compare(f"ours, {label}", f"{peer}, {label}", at_least=5 if peer == "SB3" else 1)

    for criterion, verdict, seeds, peers in (
        ("evaluation", solved_in_evaluation, 5, ("SB3", "Tianshou", "TorchRL")),
        ("training", solved_in_training, 3, ("SB3",)),
    ):
        soonest = {}
        for side in (side for side in ("ours", *peers) if side in trainers):
            tuned = {
                label: replace(own, threads=best[label][side], steps=options.pick(own.steps, quick=2 * CHECK_EVERY))
                for label, own in tunings.items()
            }
            soonest[side] = time_to_target(
                results, f"{side}, solved in {criterion}", trainers[side], tuned, verdict, seeds
            )
        for peer in peers:
            results.compare(soonest.get(peer, peer), soonest["ours"], at_least=10 if peer == "SB3" else 1)
        if (published := f"SB3, solved in {criterion}, the Zoo's settings") != soonest.get("SB3"):
            results.compare(published, soonest["ours"], at_least=10)
    return results

"""FedSARSA's clients as one batch, against a loop over them, on the paper's benchmark."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import rollhouse
from benchmarks.harness import Options, Results, Work, threads
from rollhouse.agents.fedsarsa.agent import FedSARSA
from rollhouse.agents.fedsarsa.config import FedSARSAConfig
from rollhouse.api.config import configure
from rollhouse.engine.rollout import Collector
from rollhouse.engine.spec import EnvSpec
from rollhouse.envs.federated.random_mdp import RandomMDP

ENV = "rollhouse/RandomMDP-v0"
SPREADS: dict[str, Any] = {"kernel_spread": 0.5, "reward_spread": 0.5}
CLIENTS = 1000


def run(options: Options) -> Results:
    results, clients = Results(options), options.pick(CLIENTS, 4)
    with threads(1):
        contestants = {
            "one batch": federation([range(clients)], options.device),
            "a loop over clients": federation([[client] for client in range(clients)], options.device),
            "a loop in bare NumPy": bare_loop(clients),
        }
        results.race(contestants, "steps/s", repeats=3, clients=clients)
    results.compare("one batch", "a loop over clients", at_least=100)
    results.compare("one batch", "a loop in bare NumPy")
    return results


def _config(clients: int) -> FedSARSAConfig:
    config = configure("fedsarsa", {"env": ENV, "num_envs": clients}, "paper")
    assert isinstance(config, FedSARSAConfig)
    return config


def federation(groups: Sequence[Sequence[int]], device: torch.device) -> Work:
    """A round of local steps and averaging, with the same agent and env for each group of clients in turn."""
    config, members = _config(len(groups[0])), []
    for group in groups:
        env = RandomMDP(len(group), device, **SPREADS)
        agent = FedSARSA(config, FedSARSA.build_policy(config, EnvSpec.of(env)).to(device), env)
        env.assign(torch.tensor(group))
        members.append((agent, Collector(env, agent, config.rollout_steps, config.seed, first_row=group[0])))

    def work() -> int:
        for _, collector in members:
            collector.collect()
        mean = torch.cat([agent.local for agent, _ in members]).mean(0)
        for agent, _ in members:
            agent.local.copy_(mean)
        return sum(map(len, groups)) * config.rollout_steps

    return work


def bare_loop(clients: int) -> Work:
    """The same round as one would write it for this task alone: a table for each client, and no env or agent."""
    config, generator, env = _config(clients), np.random.default_rng(0), rollhouse.make(ENV, device="cpu", **SPREADS)
    assert isinstance(env, RandomMDP)
    models = [(k[:, 0].cumsum(1).numpy(), r[:, 0].numpy()) for k, r in map(env.model, range(clients))]
    classes, states = config.classes, env.states
    tables, places = np.zeros((clients, classes, classes)), [(0, 0)] * clients

    def work() -> int:
        for client, ((cumulative, rewards), table) in enumerate(zip(models, tables, strict=True)):
            state, action = places[client]
            for moved, chosen, within in generator.random((config.rollout_steps, 3)).tolist():
                following = (int(cumulative[state].searchsorted(moved)) + action) % states
                odds = np.exp(table[following % classes] / config.temperature).cumsum()
                kind = int(odds.searchsorted(chosen * odds[-1]))
                cell, target = (state % classes, action % classes), table[following % classes, kind]
                table[cell] += config.learning_rate * (rewards[state] + config.gamma * target - table[cell])
                state, action = following, kind + classes * int(within * (states // classes))
            places[client] = state, action
        tables[:] = tables.mean(0)
        return clients * config.rollout_steps

    return work

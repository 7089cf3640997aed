"""Each client's return in its own env, under the shared policy and under its own."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from rollhouse.agents.fedsarsa.clients import arguments_of, build_clients
from rollhouse.agents.fedsarsa.config import FedSARSAConfig
from rollhouse.agents.fedsarsa.policy import build_policy
from rollhouse.engine.plug_ins import keywords_for
from rollhouse.engine.report_section import ReportSection
from rollhouse.engine.spec import EnvSpec
from rollhouse.errors import InputError
from rollhouse.runs.directory import Run, only_run
from rollhouse.runs.report import formats
from rollhouse.training.evaluator import run_episodes

__all__ = ["client_returns"]

EPISODES, MOST_SHOWN = 10, 40


def client_returns(
    run: str | Path, episodes: int = EPISODES, seed: int = 0, clients: Sequence[int] | None = None
) -> dict[str, Tensor]:
    """The mean greedy return of each client, from the same starts, under `shared` and under `own`.

    A client's own weights are those that it held before the last averaging, or, with `federate` off, learned alone.
    """
    found = only_run(Path(run).expanduser(), run)
    checkpoint = found.checkpoints.read("step", with_states=True)
    if checkpoint is None or not any("agent.own" in state for state in checkpoint.states):
        raise InputError(f"{found.path} holds no clients of fedsarsa")
    config = _config_of(found)
    clients = range(config.num_envs) if clients is None else clients
    if episodes < 1 or not clients or not set(clients) <= set(range(config.num_envs)):
        raise InputError(f"give at least one episode, and clients from 0 to {config.num_envs - 1}")
    shared = build_policy(config, EnvSpec.from_json(checkpoint.spec))
    shared.load_state_dict(checkpoint.policy)
    own = copy.deepcopy(shared)
    own.weights = nn.Parameter(torch.cat([state["agent.own"] for state in checkpoint.states])[list(clients)])
    returns = {}
    with build_clients(config, clients, torch.device("cpu")) as env:
        for name, policy in {"shared": shared, "own": own}.items():
            # As many episodes as rows, so that episode i is row i's.
            rounds = [run_episodes(env, policy, len(clients), seed * episodes + index) for index in range(episodes)]
            returns[name] = torch.tensor([[episode.total_reward for episode in played] for played in rounds]).mean(0)
    return returns


def returns_table(run: Path) -> list[ReportSection]:
    """`client_returns` as a section of the report."""
    config = _config_of(found := Run(run))
    if not found.checkpoints.folders("step"):  # a shipped policy
        return []
    count = min(config.num_envs, MOST_SHOWN)
    clients = [index * config.num_envs // count for index in range(count)]
    shared, own = (values.tolist() for values in client_returns(run, clients=clients).values())
    rows = [
        [str(client), *map(json.dumps, arguments_of(config, client).values()), *map(formats.score, scores)]
        for client, *scores in zip(clients, shared, own, strict=True)
    ]
    caption = f"The mean of {EPISODES} greedy episodes in each client's env. " + (
        "Its own weights are those that it held before the last averaging."
        if config.federate
        else "Each learned its own weights alone, and the shared ones are their mean."
    )
    caption += f" {count} of the {config.num_envs:,} clients are shown." if count < config.num_envs else ""
    return [ReportSection("Return by client", caption, ["Client", *config.vary, "Shared policy", "Own policy"], rows)]


def _config_of(run: Run) -> FedSARSAConfig:
    """Without the settings that a subclass of the agent may have added."""
    stored = FedSARSAConfig.migrated(run.settings)
    return FedSARSAConfig(**keywords_for(FedSARSAConfig, stored))

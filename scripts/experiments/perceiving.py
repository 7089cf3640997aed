"""Scoring a policy behind wrappers, and drawing what it is shown, for the experiments on perception."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure

import rollhouse
from experiments.claims import Recipe
from experiments.rearranging import ENV, successes
from rollhouse.api.fit import with_source
from rollhouse.api.loading import LoadedPolicy
from rollhouse.engine import random
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.wrappers import wrap
from rollhouse.envs.wrappers.filters import Filter
from rollhouse.envs.wrappers.layers import layers
from rollhouse.methods.attacks.policy_outputs import DifferentiablePolicy, PolicyInput
from rollhouse.methods.attacks.wrappers import Attack
from rollhouse.methods.common.distillation import TARGET, collect_labelled_states
from rollhouse.training.evaluator import run_episodes

POLICY, TASKS = "pretrained:rearrange-compact", 100
AGREEMENT = "agreement (success), %"
QUIET = {"threads": 1, "progress": False}


def fitted(name: str, out: Path, seed: int, run: str | Path = POLICY, **settings: Any) -> Path:
    settings = with_source({"run": str(run)} | settings)
    env = settings.pop("env")
    return Recipe(name, None, QUIET | settings).train(env, out, seed)


@cache
def unseen_apartments(resolution: int = 64) -> BatchedEnv:
    return rollhouse.make(ENV, TASKS, "cpu", split="new_scenes", resolution=resolution)


def success(policy: LoadedPolicy, specs: Sequence[str], seed: int, resolution: int = 64) -> float:
    return fmean(
        successes(run_episodes(wrap(unseen_apartments(resolution), specs, policy), policy.network, TASKS, seed))
    )


def states_of(policy: LoadedPolicy, env: BatchedEnv, count: int, seed: int, every: int = 1) -> Tensors:
    found = collect_labelled_states(DifferentiablePolicy(policy.network, policy.spec), env, count * every, seed)
    return {name: values[::every] for name, values in found.items()}


@torch.no_grad()
def shown_through(
    env: BatchedEnv, specs: Sequence[str], policy: LoadedPolicy, states: Tensors, seed: int
) -> PolicyInput:
    """`states` as the wrappers would show them."""
    view, wrappers = PolicyInput.of(states), reversed(list(layers(wrap(env, specs, policy))))
    for index, layer in enumerate(layer for layer in wrappers if isinstance(layer, Filter)):
        keys = random.bits(torch.tensor(random.derive_seed(seed, "shown", index)), len(states[TARGET]))
        if isinstance(layer, Attack) and layer.victim:
            view = view.with_obs(layer.attack(view, layer.victim, keys))
        else:
            view = view._replace(obs=layer.applied(view.obs, layer.changes(view.obs, keys)))
    return view


@torch.no_grad()
def agreement(policy: LoadedPolicy, view: PolicyInput, states: Tensors) -> float:
    """With what the original policy does on the clean views."""
    victim = DifferentiablePolicy(policy.network, policy.spec)
    return victim.agreement(victim(view), states[TARGET])


def save_sheet(path: Path, rows: Mapping[str, Sequence[Any]], titles: Sequence[str]) -> None:
    """A row of pictures for each label."""
    figure = Figure((1.25 * len(titles) + 0.3, 1.25 * len(rows) + 0.25), layout="constrained")
    for cells, (label, pictures) in zip(
        figure.subplots(len(rows), len(titles), squeeze=False), rows.items(), strict=True
    ):
        for axes, picture in zip(cells, pictures, strict=True):
            axes.imshow(picture, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        cells[0].set_ylabel(label, fontsize="small")
    for axes, title in zip(figure.axes, titles, strict=False):
        axes.set_title(title, fontsize="small")
    figure.savefig(path, dpi=100)

"""Merging by gradient matching (Daheim et al., 2024), and the simpler rules that are special cases of it."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.api.config import one_run
from rollhouse.api.evaluation import own_env
from rollhouse.api.loading import copy_policy, load_weights, read_checkpoint
from rollhouse.engine.spec import EnvSpec
from rollhouse.errors import InputError, unknown_name
from rollhouse.methods.merging.fisher import ENVS, Source, actor_critic, fisher_of, outputs_of, rollouts
from rollhouse.methods.merging.normalizers import share_normalizer
from rollhouse.runs.checkpoints import Checkpoint
from rollhouse.runs.directory import Run
from rollhouse.runs.trust import obeys_trust

# For each rule, the curvature of the base and of a fine-tune; None takes the Fisher.
RULES: dict[str, tuple[float | None, float | None]] = {
    "gradient-matching": (None, None),
    "task-arithmetic": (1.0, 0.0),
    "average": (0.0, 1.0),
    "fisher": (0.0, None),
}
DELTA, MIN_SHARE = 1e-6, 0.05
Curvature = Tensor | float


def gradient_matching(
    base: Tensor, h0: Curvature, tuned: Sequence[Tensor], hs: Sequence[Curvature], alphas: Sequence[float]
) -> Tensor:
    """θ0 + (H0 + Σ α H)⁻¹ Σ α (H0 + H)(θ - θ0). A removal never leaves less than a little of the curvature."""
    terms = list(zip(alphas, hs, tuned, strict=True))
    pull = sum(alpha * (h0 + h) * (own - base) for alpha, h, own in terms)
    kept = torch.as_tensor(h0 + sum(alpha * h for alpha, h, _ in terms if alpha > 0))
    left = kept + sum(alpha * h for alpha, h, _ in terms if alpha < 0)
    return base + pull / left.maximum(MIN_SHARE * kept).clamp(min=1e-30)


def merged_checkpoint(
    base: Source, runs: Sequence[Source], rule: str, alphas: Sequence[float], delta: float, base_weight: float = 1.0
) -> Checkpoint:
    """The base's, with the merged weights."""
    start, stored = read_checkpoint(one_run(base)), [read_checkpoint(one_run(run)) for run in runs]
    policy = actor_critic(base)
    names = [name for name, _ in policy.named_parameters(remove_duplicate=False) if name in start.policy]
    for run, own in zip(runs, stored, strict=True):
        EnvSpec.from_json(start.spec).require_fit(EnvSpec.from_json(own.spec), f"{os.fspath(run)} doesn't fit the base")
        load_weights(policy, own, run)
        flat = [
            (start.policy[name].flatten(), own.policy[name].flatten()) for name in names if own.policy[name].dim() > 1
        ]
        if median(functional.cosine_similarity(*pair, 0).item() for pair in flat) < 0.3:
            raise InputError(f"{os.fspath(run)} was not fine-tuned from {os.fspath(base)}: their weights are unrelated")

    # Each Fisher is a mean, and counts by its run's steps.
    counts = [base_weight * max(1, start.step), *(max(1, own.step) for own in stored)]
    fixed = [RULES[rule][0], *[RULES[rule][1]] * len(runs)]
    fishers = [fisher_of(run) if own is None else {} for run, own in zip([base, *runs], fixed, strict=True)]
    (origin, *tuned), fishers = share_normalizer(policy, [own.policy for own in (start, *stored)], fishers)
    weights = dict(origin)
    for name in names:
        h0, *hs = (
            fisher.get(name, 0.0) * count / sum(counts) if own is None else own
            for own, fisher, count in zip(fixed, fishers, counts, strict=True)
        )
        h0, hs = (h0 + delta, hs) if fixed[0] is None else (h0, [h + delta * (fixed[1] is None) for h in hs])
        weights[name] = gradient_matching(origin[name], h0, [own[name] for own in tuned], hs, alphas)
    return replace(start, policy=weights, raw={}, best=None)


@obeys_trust
def merge(
    base: Source,
    runs: Sequence[Source],
    out: Source,
    *,
    rule: str = "gradient-matching",
    alpha: float | Sequence[float] = 1.0,
    delta: float = DELTA,
    base_weight: float = 1.0,
    trust: bool = False,
) -> Run:
    """Write to `out` one policy from the `runs` that were fine-tuned from `base`. A negative `alpha` removes a run."""
    runs = [runs] if isinstance(runs, str | os.PathLike) else runs
    alphas = [alpha] * len(runs) if isinstance(alpha, int | float) else list(alpha)
    if rule not in RULES:
        raise unknown_name("rule", rule, RULES)
    if not runs or len(alphas) != len(runs) or not all(map(math.isfinite, alphas)):
        raise InputError(f"merging takes one or more runs, and one alpha or one for each; got {len(runs)} and {alphas}")
    if not (0 < delta < math.inf and 0 <= base_weight < math.inf):
        raise InputError(f"delta must be above 0 and base_weight at least 0, not {delta} and {base_weight}")
    if RULES[rule][0] == 0 and (min(alphas) < 0 or not sum(alphas)):
        raise InputError(f"the rule {rule} takes a weighted mean, so no alpha may be negative, and not all 0")
    (target := Run(out)).require_unused()
    copy_policy(one_run(base), target, merged_checkpoint(base, runs, rule, alphas, delta, base_weight))
    return target


def mismatch(merged: Source, run: Source, count: int = 4) -> float:
    """The norm of the gap between the two policies' log-likelihood gradients, on the rollouts of `run`."""
    own, policy = actor_critic(run), actor_critic(merged)
    trained = [weights for weights in policy.parameters() if weights.requires_grad]
    with own_env(run, ENVS, own) as env:
        for rollout in rollouts(own, env, count):
            for network, sign in ((policy, 1), (own, -1)):
                outputs = outputs_of(network, rollout)[0]
                log_prob = network.head.score(outputs, rollout.get("action_mask"), rollout["choice"])[0]
                (sign * log_prob.mean() / count).backward()
    others = [weights for weights in own.parameters() if weights.requires_grad]
    gaps = [a.grad + b.grad for a, b in zip(trained, others, strict=True) if a.grad is not None and b.grad is not None]
    return math.sqrt(sum(gap.square().sum().item() for gap in gaps))

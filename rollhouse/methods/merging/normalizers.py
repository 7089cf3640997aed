"""Rewriting policies for one shared normaliser, without changing what they do, so that their weights can be merged."""

from collections.abc import Sequence

import torch

from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.agents.policies.compact import CompactPolicy
from rollhouse.agents.policies.transformer import TransformerPolicy
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.nn.layers import ImageEncoder
from rollhouse.nn.normalizer import CLIP

MEAN, VARIANCE, SCALE, COUNT = (f"encoder.normalizer.{name}" for name in ("mean", "variance", "scale", "count"))
_ADVICE = "fine-tune with --anchor, which holds the normalisers still"


def share_normalizer(
    policy: ActorCritic, states: Sequence[Tensors], fishers: Sequence[Tensors]
) -> tuple[list[Tensors], list[Tensors]]:
    """The `states` of `policy`, and their `fishers`, for the normaliser of all their observations together.

    A normaliser is affine short of its clipping, so the first linear layers can absorb the difference.
    """
    trained = dict(policy.named_parameters(remove_duplicate=False))
    moved = {name for name in states[0].keys() - trained if any(not s[name].equal(states[0][name]) for s in states)}
    if not moved:
        return list(states), list(fishers)
    layers = _first_layers(policy)
    if not layers or not moved <= {MEAN, VARIANCE, SCALE, COUNT}:
        raise InputError(f"the runs differ in {min(moved)}, and this network's weights can't make up for it; {_ADVICE}")
    normalizer = policy.encoder.normalizer
    assert normalizer is not None
    means, variances = (torch.stack([state[name] for state in states]).double() for name in (MEAN, VARIANCE))
    mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
    scale = (variance + normalizer.least_variance).rsqrt()
    shared = {MEAN: mean.float(), VARIANCE: variance.float(), SCALE: scale.float(), COUNT: states[0][COUNT]}
    first = len(policy.encoder.images) * ImageEncoder.output_size  # their features come before the numbers
    columns = slice(first, first + len(mean))

    rewritten, rescaled = [], []
    for state, fisher in zip(states, fishers, strict=True):
        ratio, shift = (state[SCALE] / scale).float(), ((mean - state[MEAN]) * state[SCALE]).float()
        if ratio.max() > CLIP:  # that run clips what is usual for the others, and its weights say nothing of it
            entry = int(ratio.argmax())
            raise InputError(f"number {entry} of the observation varies far less in one run than over all; {_ADVICE}")
        state, fisher = state | shared, dict(fisher)
        for layer in layers:
            weight, bias = f"{layer}.weight", f"{layer}.bias"
            state[bias] = state[bias] + state[weight][:, columns] @ shift
            factors = torch.ones(state[weight].shape[1])
            factors[columns] = ratio
            state[weight] = state[weight] * factors
            if weight in fisher:
                fisher[weight] = fisher[weight] / factors.square()
        rewritten.append(state)
        rescaled.append(fisher)
    return rewritten, rescaled


def _first_layers(policy: ActorCritic) -> list[str]:
    """The linear layers that read the encoder's features, or none if anything else does too."""
    if policy.central or policy.encoder.text_keys:
        return []
    if isinstance(policy, CompactPolicy):
        return ["trunk.0"] if policy.shared else ["trunk.0", "critic.0"]
    return ["embed"] if isinstance(policy, TransformerPolicy) else []

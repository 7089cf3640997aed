"""The EWC-style penalty under which gradient matching assumes that policies are fine-tuned."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.api.config import one_run
from rollhouse.api.loading import read_checkpoint
from rollhouse.engine import distributed
from rollhouse.methods.merging.fisher import fisher_of
from rollhouse.methods.merging.merge import DELTA


def anchor_pull(policy: ActorCritic, base: str, weight: float) -> Callable[[Tensor], Tensor]:
    """From the flat trainable weights to the gradient of ½ weight (θ - θ0)ᵀ H0 (θ - θ0)."""
    start, fisher = distributed.from_leader(lambda: (read_checkpoint(one_run(base)).policy, fisher_of(base)))
    names = [name for name, own in policy.named_parameters() if own.requires_grad]
    device = next(policy.parameters()).device
    origin = torch.cat([start[name].flatten() for name in names]).to(device)
    curvature = torch.cat([fisher.get(name, 0 * start[name]).flatten() for name in names]).to(device)
    stiffness = weight * (curvature + DELTA)
    return lambda weights: stiffness * (weights - origin)

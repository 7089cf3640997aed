"""Fine-tuning under the penalty that gradient matching assumes."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollhouse.agents.configuring import one_run
from rollhouse.agents.loading import read_checkpoint
from rollhouse.agents.transfer.fisher import fisher_of
from rollhouse.agents.transfer.merging import DELTA
from rollhouse.engine import distributed
from rollhouse.nn.actor_critic import ActorCritic


def anchor_pull(policy: ActorCritic, base: str, weight: float) -> Callable[[Tensor], Tensor]:
    """From the flat trainable weights to the gradient of ½ weight (θ - θ0)ᵀ H0 (θ - θ0)."""
    start, fisher = distributed.from_leader(lambda: (read_checkpoint(one_run(base)).policy, fisher_of(base)))
    names = [name for name, own in policy.named_parameters() if own.requires_grad]
    device = next(policy.parameters()).device
    origin = torch.cat([start[name].flatten() for name in names]).to(device)
    curvature = torch.cat([fisher.get(name, 0 * start[name]).flatten() for name in names]).to(device)
    stiffness = weight * (curvature + DELTA)
    return lambda weights: stiffness * (weights - origin)

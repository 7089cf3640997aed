"""The fixed point of linear SARSA in finite MDPs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollhouse.errors import InputError

_ITERATIONS, _TOLERANCE = 500, 1e-11


def sarsa_fixed_point(
    models: Sequence[tuple[Tensor, Tensor]], features: Tensor, gamma: float, temperature: float
) -> Tensor:
    """The θ that solves ΣA(θ) θ = Σb(θ) over `models`, under the softmax policy of that same θ.

    A model is a kernel `[S, A, S]` with rewards `[S, A]`, and `features` is `[S, A, d]`, all in float64. One model
    gives a client's own fixed point. Several give the limit of their federation as the learning rate falls.
    """
    weights = features.new_zeros(features.shape[-1])
    for _ in range(_ITERATIONS):
        policy = (features @ weights / temperature).softmax(-1)
        systems = [_system(kernel, reward, features, policy, gamma) for kernel, reward in models]
        matrix, vector = (torch.stack(parts).sum(0) for parts in zip(*systems, strict=True))
        before, weights = weights, torch.linalg.pinv(matrix) @ vector
        if (weights - before).norm() <= _TOLERANCE * (1 + weights.norm()):
            return weights
    raise InputError(f"no fixed point was found at temperature {temperature:g}; one is certain only at a high one")


def _system(kernel: Tensor, reward: Tensor, features: Tensor, policy: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """A = E[φ (φ − γφ′)ᵀ] and b = E[rφ], under the policy's stationary distribution."""
    chain = torch.einsum("sa,sat->st", policy, kernel)
    states = torch.linalg.solve(torch.eye(len(chain)) - chain.T + 1, torch.ones_like(chain[0]))
    weighted = ((states.unsqueeze(1) * policy).unsqueeze(-1) * features).flatten(0, 1).T
    successor = kernel @ torch.einsum("sa,sad->sd", policy, features)
    return weighted @ (features - gamma * successor).flatten(0, 1), weighted @ reward.flatten()

"""Projected-gradient attacks on a batch of values or of graphs. Each row has its own budget."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.methods.attacks.policy_outputs import gradient

Norm = Literal["inf", "2", "warp"]
# From perturbed values `[B, ...]` and the index of a random draw, to the loss `[B]` that the attacker maximises.
Objective = Callable[[Tensor, int], Tensor]
WARP_CELL, LINK_DRAWS, _BISECTIONS = 4, 20, 24


@torch.enable_grad()
def pgd_attack(
    objective: Objective,
    clean: Tensor,
    bounds: tuple[Tensor | float, Tensor | float],
    epsilon: float,
    steps: int = 1,
    norm: Norm = "inf",
    draws: int = 1,
) -> Tensor:
    """Projected gradient ascent, of which one step is FGSM. Each step sums the gradients of `draws` random draws (EOT).

    Under "warp" the values are images, and `epsilon` is how many pixels a smooth flow may move each point.
    """

    def perturbed(delta: Tensor) -> Tensor:
        moved = _warped(clean, delta) if norm == "warp" else clean + delta
        within = moved.maximum(torch.as_tensor(bounds[0])).minimum(torch.as_tensor(bounds[1]))
        return moved + (within - moved).detach()  # so that a value at a bound can still come back

    grid_size = (math.ceil(side / WARP_CELL) for side in clean.shape[2:])
    delta = clean.new_zeros(len(clean), 2, *grid_size) if norm == "warp" else torch.zeros_like(clean)
    step_size = epsilon * min(1, 2.5 / steps)
    for step in range(steps):
        delta.requires_grad_()
        gradients = (gradient(objective(perturbed(delta), step * draws + n).sum(), [delta])[0] for n in range(draws))
        grad, delta = sum(gradients, torch.zeros_like(delta)), delta.detach()
        if norm == "2":
            delta = delta + step_size * grad / _norm(grad)
            delta = delta * (epsilon / _norm(delta)).clamp(max=1)
        else:
            delta = (delta + step_size * grad.sign()).clamp(-epsilon, epsilon)
    return perturbed(delta)


def _norm(values: Tensor) -> Tensor:
    return values.flatten(1).norm(dim=1).clamp(min=1e-20).view(-1, *[1] * (values.dim() - 1))


def _warped(images: Tensor, flow: Tensor) -> Tensor:
    height, width = images.shape[2:]
    still = torch.eye(2, 3, device=images.device).unsqueeze(0)
    flow = functional.interpolate(flow, (height, width), mode="bilinear").permute(0, 2, 3, 1)
    grid = functional.affine_grid(still, [1, 1, height, width], False) + flow * flow.new_tensor([2 / width, 2 / height])
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def project_to_budget(flips: Tensor, budget: Tensor) -> Tensor:
    """The nearest point `[B, n]` whose entries lie from 0 to 1, and sum to at most `budget` `[B, 1]`."""
    low, high = torch.zeros_like(budget), flips.amax(1, keepdim=True).clamp(min=0)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        over = (flips - middle).clamp(0, 1).sum(1, keepdim=True) > budget
        low, high = torch.where(over, middle, low), torch.where(over, high, middle)
    return (flips - high).clamp(0, 1)


def flip_edges(links: Tensor, flips: Tensor) -> Tensor:
    """`links` `[B, A, A]` with each pair of agents flipped, both ways, by its share in `flips` `[B, pairs]`."""
    agents = torch.arange(links.shape[-1], device=links.device)
    low, high = agents.minimum(agents.unsqueeze(1)), agents.maximum(agents.unsqueeze(1))
    pair = torch.where(low < high, high * (high - 1) // 2 + low, flips.shape[1])
    return links + (1 - 2 * links) * functional.pad(flips, (0, 1))[:, pair]


def _budget(links: Tensor, share: float) -> tuple[int, Tensor]:
    """The number of pairs, and how many of them may be flipped in each graph."""
    agents = links.shape[-1]
    count = (links.sum((1, 2)) - links.diagonal(dim1=1, dim2=2).sum(1)) / 2
    return agents * (agents - 1) // 2, (share * count).round().unsqueeze(1)


def _highest(scores: Tensor, budget: Tensor) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1) < budget


def flip_random_edges(links: Tensor, share: float, keys: Tensor) -> Tensor:
    """`links` `[B, A, A]` with random pairs flipped, as many as `share` of each graph's edges."""
    pairs, budget = _budget(links, share)
    return flip_edges(links, _highest(random.uniform(keys, pairs), budget).float())


def pgd_edge_attack(
    objective: Callable[[Tensor], Tensor],
    links: Tensor,
    share: float,
    keys: Tensor,
    steps: int = 100,
    caught: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """PGD on relaxed flips of up to `share` of `links` `[B, A, A]`. Returns the worst of 20 samples from the result.

    `caught` marks the links of a graph that a defence would remove. Inserted ones among them are not sampled again.
    """
    pairs, budget = _budget(links, share)
    flips = project_to_budget(0.02 * random.uniform(random.fold(keys, -1), pairs), budget)
    for step in range(steps):
        with torch.enable_grad():
            (grad,) = gradient(objective(flip_edges(links, flips.requires_grad_())).sum(), [flips])
        # Scaled for each graph, since a confident policy leaves gradients of any size.
        grad = grad / grad.abs().amax(1, keepdim=True).clamp(min=1e-30)
        flips = project_to_budget(flips.detach() + grad / math.sqrt(step + 1), budget)
    worst, highest_loss = links, links.new_full((len(links),), -math.inf)
    rows, columns = torch.tril_indices(links.shape[1], links.shape[2], -1, device=links.device)
    for draw in range(LINK_DRAWS):
        lead = flips - random.uniform(random.fold(keys, draw), pairs)
        drawn = flip_edges(links, ((lead > 0) & _highest(lead, budget)).float())
        if caught is not None:
            seen = caught(drawn) & (drawn > links)
            drawn = torch.where(seen, links, drawn)
            flips = flips * ~(seen | seen.mT)[:, rows, columns]
            free = (budget - flips.sum(1, keepdim=True)).clamp(min=0)
            flips = flips + free * random.uniform(random.fold(keys, -2 - draw), pairs) * 2 / pairs
        loss = objective(drawn)
        worst = torch.where((loss > highest_loss)[:, None, None], drawn, worst)
        highest_loss = highest_loss.maximum(loss)
    return worst

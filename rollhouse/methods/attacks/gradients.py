"""Gradient attacks on a batch of values, or of graphs. Each row is attacked on its own, within its own budget."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.methods.attacks.policy_outputs import gradient

Norm = Literal["inf", "2", "warp"]
# From attacked values and a number for the draw of any randomness, to what the attacker maximises, for each row.
Objective = Callable[[Tensor, int], Tensor]
WARP_CELL, LINK_DRAWS, _BISECTIONS = 4, 20, 24


@torch.enable_grad()
def attacked(
    objective: Objective,
    clean: Tensor,
    bounds: tuple[Tensor | float, Tensor | float],
    epsilon: float,
    steps: int = 1,
    norm: Norm = "inf",
    draws: int = 1,
) -> Tensor:
    """Projected gradient ascent, of which one step is FGSM. Each step averages the gradients of `draws` draws.

    Under "warp" the values are images, and `epsilon` is how many pixels a smooth flow may move each point.
    """

    def shown(change: Tensor) -> Tensor:
        moved = _warped(clean, change) if norm == "warp" else clean + change
        within = moved.maximum(torch.as_tensor(bounds[0])).minimum(torch.as_tensor(bounds[1]))
        return moved + (within - moved).detach()  # so that a value at a bound can still come back

    cells = (math.ceil(side / WARP_CELL) for side in clean.shape[2:])
    change = clean.new_zeros(len(clean), 2, *cells) if norm == "warp" else torch.zeros_like(clean)
    stride = epsilon * min(1, 2.5 / steps)
    for step in range(steps):
        change.requires_grad_()
        slopes = (gradient(objective(shown(change), step * draws + n).sum(), [change])[0] for n in range(draws))
        slope, change = sum(slopes, torch.zeros_like(change)), change.detach()
        if norm == "2":
            change = change + stride * slope / _length(slope)
            change = change * (epsilon / _length(change)).clamp(max=1)
        else:
            change = (change + stride * slope.sign()).clamp(-epsilon, epsilon)
    return shown(change)


def _length(values: Tensor) -> Tensor:
    return values.flatten(1).norm(dim=1).clamp(min=1e-20).view(-1, *[1] * (values.dim() - 1))


def _warped(images: Tensor, flow: Tensor) -> Tensor:
    height, width = images.shape[2:]
    still = torch.eye(2, 3, device=images.device).unsqueeze(0)
    flow = functional.interpolate(flow, (height, width), mode="bilinear").permute(0, 2, 3, 1)
    grid = functional.affine_grid(still, [1, 1, height, width], False) + flow * flow.new_tensor([2 / width, 2 / height])
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def within_budget(flips: Tensor, budget: Tensor) -> Tensor:
    """The nearest point `[B, n]` whose entries lie from 0 to 1, and sum to at most `budget` `[B, 1]`."""
    low, high = torch.zeros_like(budget), flips.amax(1, keepdim=True).clamp(min=0)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        over = (flips - middle).clamp(0, 1).sum(1, keepdim=True) > budget
        low, high = torch.where(over, middle, low), torch.where(over, high, middle)
    return (flips - high).clamp(0, 1)


def flipped(links: Tensor, flips: Tensor) -> Tensor:
    """`links` `[B, A, A]` with each pair of agents switched, both ways, by its share in `flips` `[B, pairs]`."""
    agents = torch.arange(links.shape[-1], device=links.device)
    low, high = agents.minimum(agents.unsqueeze(1)), agents.maximum(agents.unsqueeze(1))
    pair = torch.where(low < high, high * (high - 1) // 2 + low, flips.shape[1])
    return links + (1 - 2 * links) * functional.pad(flips, (0, 1))[:, pair]


def _budget(links: Tensor, share: float) -> tuple[int, Tensor]:
    """The number of pairs, and how many of them may be switched in each graph."""
    agents = links.shape[-1]
    count = (links.sum((1, 2)) - links.diagonal(dim1=1, dim2=2).sum(1)) / 2
    return agents * (agents - 1) // 2, (share * count).round().unsqueeze(1)


def _highest(scores: Tensor, budget: Tensor) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1) < budget


def randomly_flipped(links: Tensor, share: float, keys: Tensor) -> Tensor:
    pairs, budget = _budget(links, share)
    return flipped(links, _highest(random.uniform(keys, pairs), budget).float())


def attacked_links(
    objective: Callable[[Tensor], Tensor],
    links: Tensor,
    share: float,
    keys: Tensor,
    steps: int = 100,
    caught: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Ascends on relaxed flips of up to `share` of the links, and keeps the most harmful of 20 draws from them.

    `caught` marks the links of a graph that a defence would remove. Inserted ones among them are not drawn again.
    """
    pairs, budget = _budget(links, share)
    flips = within_budget(0.02 * random.uniform(random.fold(keys, -1), pairs), budget)
    for step in range(steps):
        with torch.enable_grad():
            (slope,) = gradient(objective(flipped(links, flips.requires_grad_())).sum(), [flips])
        # Scaled for each graph, since a confident policy leaves gradients of any size.
        slope = slope / slope.abs().amax(1, keepdim=True).clamp(min=1e-30)
        flips = within_budget(flips.detach() + slope / math.sqrt(step + 1), budget)
    worst, most = links, links.new_full((len(links),), -math.inf)
    rows, columns = torch.tril_indices(links.shape[1], links.shape[2], -1, device=links.device)
    for draw in range(LINK_DRAWS):
        lead = flips - random.uniform(random.fold(keys, draw), pairs)
        drawn = flipped(links, ((lead > 0) & _highest(lead, budget)).float())
        if caught is not None:
            seen = caught(drawn) & (drawn > links)
            drawn = torch.where(seen, links, drawn)
            flips = flips * ~(seen | seen.mT)[:, rows, columns]
            free = (budget - flips.sum(1, keepdim=True)).clamp(min=0)
            flips = flips + free * random.uniform(random.fold(keys, -2 - draw), pairs) * 2 / pairs
        harm = objective(drawn)
        worst, most = torch.where((harm > most)[:, None, None], drawn, worst), most.maximum(harm)
    return worst

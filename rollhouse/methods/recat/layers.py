"""A contextual inside-outside layer."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from rollhouse.methods.recat.chart import Chart
from rollhouse.nn.layers import MLP

HEADS = 4
Score = Callable[[Tensor, Tensor], Tensor]


class Compatibility(nn.Module):
    """A score `[n]` for pairs of vectors `[n, size]`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.first, self.second = (MLP(size, [size], "relu").with_output(size, 0.5) for _ in range(2))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return (self.first(first) * self.second(second)).sum(-1) / first.shape[-1] ** 0.5


class Compose(nn.Module):
    """One Transformer block over a parent, its left part and its right part."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.roles = nn.Parameter(torch.randn(3, size) * 0.5)
        self.query, self.pairs, self.mix = nn.Linear(size, size), nn.Linear(size, 2 * size), nn.Linear(size, size)
        self.mlp = MLP(size, [2 * size], "relu").with_output(size, 0.5)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(size), nn.LayerNorm(size)

    def forward(self, parent: Tensor, left: Tensor, right: Tensor, read: slice) -> Tensor:
        """Only the slots to `read`. With three keys, plain products beat the attention kernels."""
        slots = torch.stack([parent, left, right]) + self.roles.unsqueeze(1)
        query = self.query(slots[read]).unflatten(-1, (HEADS, -1)).unsqueeze(1)
        key, value = self.pairs(slots).unflatten(-1, (2, HEADS, -1)).unbind(2)
        weights = ((query * key).sum(-1, keepdim=True) / key.shape[-1] ** 0.5).softmax(1)
        slots = self.attention_norm(slots[read] + self.mix((weights * value).sum(1).flatten(2)))
        return self.mlp_norm(slots + self.mlp(slots))


def inside(chart: Chart, words: Tensor, context: Tensor, compose: Compose, fit: Score) -> tuple[Tensor, Tensor, Tensor]:
    """Each cell's vector and score, from short spans up, and the score of each split. `context` is per cell."""
    vectors, scores, all_ways = words, words.new_zeros(len(words)), [words.new_zeros(0)]
    for (first, last), splits in zip(chart.levels[1:], chart.splits[1:], strict=True):
        cell, left, right = torch.from_numpy(splits).to(words.device).unbind(1)
        parts = vectors.index_select(0, left), vectors.index_select(0, right)
        all_ways.append(ways := fit(*parts) + scores[left] + scores[right])
        composed = compose(context.index_select(0, cell), *parts, slice(0, 1))[0]
        new_vectors, new_scores = _averaged(composed, ways, cell - first, last - first)
        vectors, scores = torch.cat([vectors, new_vectors]), torch.cat([scores, new_scores])
    return vectors, scores, torch.cat(all_ways)


def outside(chart: Chart, inner: Tensor, inner_scores: Tensor, compose: Compose, fit: Score) -> Tensor:
    """Each cell's vector in its context, from the roots down."""

    def on_device(indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices).to(inner.device)

    # The pending messages from parents, and the chart cells that receive them.
    messages, scores, receivers = inner[on_device(chart.roots)], inner.new_zeros(len(chart.roots)), chart.roots
    by_level = []
    for (first, last), splits in zip(chart.levels[::-1], chart.splits[::-1], strict=True):
        now, later = (on_device(np.flatnonzero(due)) for due in (receivers >= first, receivers < first))
        owners = on_device(receivers[receivers >= first] - first)
        outer, outer_scores = _averaged(messages.index_select(0, now), scores[now], owners, last - first)
        by_level.append(outer)
        if not len(splits):
            break
        cell, left, right = on_device(splits).unbind(1)
        parent, parts = outer.index_select(0, cell - first), [inner.index_select(0, part) for part in (left, right)]
        slots, siblings = compose(parent, *parts, slice(1, 3)), torch.cat([right, left])
        new = fit(parent.repeat(2, 1), torch.cat(parts[::-1])) + outer_scores[cell - first].repeat(2)
        messages = torch.cat([messages.index_select(0, later), slots.flatten(0, 1)])
        scores = torch.cat([scores[later], new + inner_scores[siblings]])
        receivers = np.concatenate([receivers[receivers < first], splits[:, 1], splits[:, 2]])
    return torch.cat(by_level[::-1])


def _averaged(vectors: Tensor, scores: Tensor, owners: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each owner, its vectors and its scores weighted by the softmax of those scores."""
    highest = scores.new_zeros(count).scatter_reduce(0, owners, scores.detach(), "amax", include_self=False)
    weights = (scores - highest[owners]).exp().unsqueeze(1)
    rows = torch.cat([vectors, scores.unsqueeze(1), torch.ones_like(weights)], 1) * weights
    sums = rows.new_zeros(count, rows.shape[1]).index_add(0, owners, rows)
    means = sums[:, :-1] / sums[:, -1:]
    return means[:, :-1], means[:, -1]

"""`Trees` on the CPU, one tree at a time, where a simulation touches only the nodes on its path.

The reference is the torch form in `search`, and a test holds both equal to a plain search.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.jit import njit
from rollhouse.engine.overrides import unchanged
from rollhouse.engine.tensors import Floats, Integers, on_host

PRIOR_WEIGHT, PRIOR_VISITS = 1.25, 19652
MIN_RANGE = 0.01  # of the advantages in a tree, when they are scaled


class Arrays(NamedTuple):
    """Views of the tensors of these names in `Trees`."""

    actions: Integers
    prior: Floats
    child: Integers
    parent: Integers
    depth: Floats
    visits: Floats
    reward: Floats
    value: Floats
    path_reward: Floats
    returns: Floats
    ancestors: Floats
    best_sum: Floats
    best_count: Floats
    optimistic: Floats


class Kernels:
    """They stand in for the methods of `Trees` with these names, unless any that they rely on is overridden."""

    def __init__(self, trees: Any, original: type) -> None:
        bypassed = "advantages", "_store_node", "_select", "_link", "_sample", "_back_up", "_read", "_write"
        self.usable = on_host(trees.key) and unchanged(trees, original, *bypassed)
        if self.usable:
            self._arrays = Arrays(*(getattr(trees, name).numpy() for name in Arrays._fields))
            self._latent, self._newest = trees.latent.numpy(), trees.newest.numpy()
            self._search, self._key = trees.search, trees.key

    def _store_node(self, node: Any) -> None:
        for stored, values in zip(
            (self._latent, self._arrays.reward, self._arrays.value), (node.latent, node.reward, node.value), strict=True
        ):
            stored[:, self._newest[0]] = values.numpy(force=True)

    def _select(self) -> tuple[Tensor, Tensor]:
        parent, slot = _select(self._arrays, self._newest[0] + 1, float(self._search.gamma))
        return torch.from_numpy(parent), torch.from_numpy(slot)

    def _link(self, parent: Tensor, slot: Tensor) -> None:
        _link(self._arrays, self._newest[0], parent.numpy(), slot.numpy(), float(self._search.gamma))

    def _sample(self, probs: Tensor) -> None:
        draws = random.uniform(random.fold(self._key, self._newest[0]), self._search.samples * probs.shape[1])
        _sample(self._arrays, self._newest[0], probs.numpy(force=True), draws.numpy())

    def _back_up(self) -> None:
        search = self._search
        _back_up(self._arrays, self._newest[0], *map(float, (search.gamma, search.optimism, search.depth_decay)))


@njit(error_model="numpy")
def _select(t: Arrays, size: int, gamma: float) -> tuple[Integers, Integers]:
    parents, slots = np.zeros(len(t.child), np.int64), np.zeros(len(t.child), np.int64)
    advantage, powers = np.zeros(size), gamma ** np.arange(size)
    for row in range(len(t.child)):
        low, high = (np.inf, -np.inf) if size > 1 else (0.0, 0.0)
        for node in range(1, size):
            value = (t.optimistic[row, node] - t.path_reward[row, node]) / powers[int(t.depth[row, node])]
            advantage[node] = t.reward[row, node] + gamma * value - t.value[row, t.parent[row, node]]
            low, high = min(low, advantage[node]), max(high, advantage[node])
        node = 0
        while True:
            total, best, chosen = 0.0, -np.inf, 0
            for slot in range(t.child.shape[2]):
                total += t.visits[row, t.child[row, node, slot]]
            exploration = math.sqrt(max(total, 1.0)) * (
                PRIOR_WEIGHT + math.log((total + PRIOR_VISITS + 1) / PRIOR_VISITS)
            )
            for slot in range(t.child.shape[2]):
                child, prior = t.child[row, node, slot], t.prior[row, node, slot]
                score = min(max((advantage[child] - low) / max(high - low, MIN_RANGE), 0.0), 1.0)
                score += prior * exploration / (1 + t.visits[row, child]) + 1e3 * (node == 0 and child == 0)
                if prior > 0 and score > best:
                    best, chosen = score, slot
            if t.child[row, node, chosen] == 0:
                break
            node = t.child[row, node, chosen]
        parents[row], slots[row] = node, chosen
    return parents, slots


@njit()
def _link(t: Arrays, new: int, parents: Integers, slots: Integers, gamma: float) -> None:
    for row, parent in enumerate(parents):
        t.child[row, parent, slots[row]], t.parent[row, new] = new, parent
        t.depth[row, new] = t.depth[row, parent] + 1
        t.path_reward[row, new] = t.path_reward[row, parent] + gamma ** int(t.depth[row, parent]) * t.reward[row, new]
        for node in range(new):
            t.ancestors[row, new, node] = t.ancestors[row, parent, node]


@njit()
def _sample(t: Arrays, node: int, probs: Floats, draws: Floats) -> None:
    rows, _, samples, agents = t.actions.shape
    cumulative = np.empty(probs.shape[2], np.float32)
    for row in range(rows):
        for agent in range(agents):
            total = 0.0
            for choice in range(len(cumulative)):
                total += probs[row, agent, choice]
                cumulative[choice] = total
            for slot in range(samples):
                draw, below = draws[row, agent * samples + slot] * cumulative[-1], 0
                for choice in range(len(cumulative) - 1):
                    below += cumulative[choice] < draw
                t.actions[row, node, slot, agent] = below
        for slot in range(samples):  # a repeated action counts for its first slot
            for first in range(slot + 1):
                equal = True
                for agent in range(agents):
                    equal &= t.actions[row, node, first, agent] == t.actions[row, node, slot, agent]
                if equal:
                    t.prior[row, node, first] += 1
                    break
        for slot in range(samples):
            t.prior[row, node, slot] /= samples


@njit(error_model="numpy")
def _back_up(t: Arrays, new: int, gamma: float, optimism: float, depth_decay: float) -> None:
    ordered = np.empty(new + 1, np.float32)
    for row in range(len(t.child)):
        depth, node = int(t.depth[row, new]), new
        t.ancestors[row, new, new] = 1
        t.returns[row, new] = t.path_reward[row, new] + gamma**depth * t.value[row, new]
        for distance in range(depth + 1):
            members = 0
            for other in range(node, new + 1):
                if t.depth[row, other] == depth and t.ancestors[row, other, node]:
                    place = members
                    while place and ordered[place - 1] < t.returns[row, other]:
                        ordered[place], place = ordered[place - 1], place - 1
                    ordered[place], members = t.returns[row, other], members + 1
            count, weight, best = max(1, math.ceil((1 - optimism) * members - 1e-4)), depth_decay**distance, 0.0
            for place in range(count):
                best += ordered[place]
            t.best_sum[row, depth, node], t.best_count[row, depth, node] = weight * best, weight * count
            total = weights = 0.0
            for level in range(new + 1):
                total, weights = total + t.best_sum[row, level, node], weights + t.best_count[row, level, node]
            t.optimistic[row, node] = total / weights
            t.visits[row, node] += node > 0
            node = t.parent[row, node]

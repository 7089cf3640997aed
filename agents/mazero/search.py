"""Sampled tree search with optimistic values, OS(λ), for a batch of roots at once.

Simulation j adds node j to every tree, so all shapes are known beforehand and nothing is read back to the host.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rollhouse.agents.mazero import tree_kernels as kernels
from rollhouse.agents.mazero.tree_kernels import LEAST_RANGE, PRIOR_VISITS, PRIOR_WEIGHT
from rollhouse.engine import random
from rollhouse.engine.tensors import on_host
from rollhouse.nn.actions import ILLEGAL

NOISE_SHARE, NOISE_CONCENTRATION = 0.25, 0.3


class Node(NamedTuple):
    latent: Tensor  # [B, ...]
    logits: Tensor  # [B, agents, choices]
    value: Tensor  # [B]
    reward: Tensor  # [B], on the way here


class Findings(NamedTuple):
    """Of the root's sampled joint actions. A repeated one has no visits."""

    actions: Tensor  # [B, K, agents]
    shares: Tensor  # [B, K], of the visits
    advantages: Tensor  # [B, K]


@dataclass(frozen=True)
class Search:
    simulations: int
    samples: int  # K, the joint actions drawn at a node
    gamma: float
    optimism: float  # ρ: the share of the worst returns at each depth that a value ignores
    depth_decay: float  # λ

    def __call__(self, root: Node, probs: Tensor, advance: Callable[[Tensor, Tensor], Node], key: Tensor) -> Findings:
        """Search from `root`, where the agents draw by `probs`. `advance` takes latents and joint actions."""
        trees = (HostTrees if on_host(probs) else Trees)(self, root, probs, key)
        for _ in range(self.simulations):
            parent, slot = trees.select()
            trees.attach(parent, slot, advance(*trees.edge(parent, slot)))
        children = trees.child[:, 0]
        shares = trees.visits.gather(1, children) / self.simulations
        return Findings(trees.actions[:, 0], shares, trees.advantages().gather(1, children))


class Trees:
    """`[B, nodes, ...]` tensors. An edge's figures are kept at its child, and an edge not yet taken leads to node 0,
    which is nobody's child and so has neither visits nor an advantage."""

    def __init__(self, search: Search, root: Node, probs: Tensor, key: Tensor) -> None:
        self.search, self.size, self.key = search, 1, key
        (rows, agents, _), nodes, device = probs.shape, search.simulations + 1, probs.device
        self.rows, self.nodes = torch.arange(rows, device=device), torch.arange(nodes, device=device)

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(rows, nodes, *shape, dtype=dtype, device=device)

        self.latent = root.latent.new_empty(rows, nodes, *root.latent.shape[1:])
        self.actions, self.prior = zeros(search.samples, agents, dtype=torch.int64), zeros(search.samples)
        self.child, self.parent = zeros(search.samples, dtype=torch.int64), zeros(dtype=torch.int64)
        self.depth, self.visits, self.reward, self.value = zeros(), zeros(), zeros(), zeros()
        self.earned = zeros()  # the discounted rewards on the way from the root
        self.returns = zeros()  # those, and the node's discounted value
        self.lineage = zeros(nodes)  # [B, x, s]: 1 where s is x or one of its ancestors
        # [B, depth, s]: the sum and the number of the best returns among s's descendants at that depth, weighted.
        self.best_sum, self.best_count = zeros(nodes), zeros(nodes)
        self.optimistic = zeros()  # the return from the root, as OS(λ) rates it at this node

        self.latent[:, 0], self.value[:, 0] = root.latent, root.value
        self._sample(0, probs)
        self._back_up(0)

    def advantages(self) -> Tensor:
        size, gamma = self.size, self.search.gamma
        value = (self.optimistic[:, :size] - self.earned[:, :size]) / gamma ** self.depth[:, :size]
        advantage = self.reward[:, :size] + gamma * value - self.value.gather(1, self.parent[:, :size])
        return advantage * (self.nodes[:size] > 0)

    def select(self) -> tuple[Tensor, Tensor]:
        """Where each tree grows next: a node, and the slot of one of its actions."""
        size, advantages = self.size, self.advantages()
        child, prior = self.child[:, :size], self.prior[:, :size]
        low, high = advantages[:, min(1, size - 1) :].aminmax(dim=1, keepdim=True)
        scaled = ((advantages - low) / (high - low).clamp(min=LEAST_RANGE)).clamp(0, 1)
        scaled, visits = (values.gather(1, child.flatten(1)).view_as(child) for values in (scaled, self.visits))
        scores = edge_scores(scaled, prior, visits)
        scores[:, 0] += 1e3 * (child[:, 0] == 0)  # each of the root's actions is tried once first
        slot = scores.masked_fill_(prior == 0, -math.inf).argmax(-1)
        # Every node points to its best child, or to itself if that is new. Doubling the pointers finds the path's end.
        best = child.gather(2, slot.unsqueeze(2)).squeeze(2)
        pointer = torch.where(best > 0, best, self.nodes[:size])
        for _ in range((size - 1).bit_length()):
            pointer = pointer.gather(1, pointer)
        return pointer[:, 0], slot.gather(1, pointer[:, :1])[:, 0]

    def edge(self, parent: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
        """The latent at its start, and its joint action."""
        start = self.rows * len(self.nodes) + parent
        actions = self.actions.flatten(0, 2).index_select(0, start * self.search.samples + slot)
        return self.latent.flatten(0, 1).index_select(0, start), actions

    def attach(self, parent: Tensor, slot: Tensor, node: Node) -> None:
        new = self.size
        self.size += 1
        self.latent[:, new], self.reward[:, new], self.value[:, new] = node.latent, node.reward, node.value
        self._link(new, parent, slot)
        self._sample(new, node.logits.softmax(-1))
        self._back_up(new)

    def _link(self, new: int, parent: Tensor, slot: Tensor) -> None:
        rows, depth = self.rows, self.depth[self.rows, parent]
        self.child[rows, parent, slot] = self.nodes[new]
        self.parent[:, new], self.depth[:, new], self.lineage[:, new] = parent, depth + 1, self.lineage[rows, parent]
        self.earned[:, new] = self.earned[rows, parent] + self.search.gamma**depth * self.reward[:, new]

    def _sample(self, node: int, probs: Tensor) -> None:
        actions = draw_joint_actions(probs, self.search.samples, random.fold(self.key, node))
        equal = (actions.unsqueeze(1) == actions.unsqueeze(2)).all(-1)
        self.actions[:, node], self.prior[:, node] = actions, equal.sum(-1) * ~equal.tril(-1).any(-1) / equal.shape[1]

    def _back_up(self, new: int) -> None:
        """Only the new node's depth changes. Returns from the root order its nodes as those from any ancestor do."""
        size, search, depth = self.size, self.search, self.depth[:, new, None]
        self.lineage[:, new, new] = 1
        self.visits[:, 1:] += self.lineage[:, new, 1:]
        self.returns[:, new] = self.earned[:, new] + search.gamma ** depth[:, 0] * self.value[:, new]
        returns, order = self.returns[:, :size].sort(dim=1, descending=True)
        members = self.lineage[self.rows.unsqueeze(1), order, :size]
        members *= (self.depth.gather(1, order) == depth).unsqueeze(2)
        rank = members.cumsum(1)
        count = rank[:, -1].clamp(max=1).maximum(((1 - search.optimism) * rank[:, -1] - 1e-4).ceil())
        total = (returns.unsqueeze(1) @ members.mul_(rank <= count.unsqueeze(1)))[:, 0]
        weight, level = search.depth_decay ** (depth - self.depth[:, :size]).clamp(min=0), depth[:, 0].long()
        self.best_sum[self.rows, level, :size], self.best_count[self.rows, level, :size] = (
            weight * total,
            weight * count,
        )
        self.optimistic[:, :size] = self.best_sum[:, :size, :size].sum(1) / self.best_count[:, :size, :size].sum(1)


class HostTrees(Trees):
    @cached_property
    def _arrays(self) -> kernels.Arrays:
        return kernels.Arrays(*(getattr(self, name).numpy(force=True) for name in kernels.Arrays._fields))

    def select(self) -> tuple[Tensor, Tensor]:
        parent, slot = kernels.select(self._arrays, self.size, float(self.search.gamma))
        return torch.from_numpy(parent), torch.from_numpy(slot)

    def _link(self, new: int, parent: Tensor, slot: Tensor) -> None:
        kernels.link(self._arrays, new, parent.numpy(), slot.numpy(), float(self.search.gamma))

    def _sample(self, node: int, probs: Tensor) -> None:
        draws = random.uniform(random.fold(self.key, node), self.search.samples * probs.shape[1])
        kernels.sample(self._arrays, node, probs.numpy(force=True), draws.numpy())

    def _back_up(self, new: int) -> None:
        search = self.search
        kernels.back_up(self._arrays, new, *map(float, (search.gamma, search.optimism, search.depth_decay)))


def edge_scores(scaled_advantage: Tensor, prior: Tensor, visits: Tensor) -> Tensor:
    """The upper confidence bound of each action, on the last axis. With no visits yet, the prior decides."""
    total = visits.sum(-1, keepdim=True)
    reach = total.clamp(min=1).sqrt() * (PRIOR_WEIGHT + ((total + PRIOR_VISITS + 1) / PRIOR_VISITS).log())
    return scaled_advantage + prior * reach / (1 + visits)


def draw_joint_actions(probs: Tensor, samples: int, key: Tensor) -> Tensor:
    """`[B, samples, agents]`, each agent from its own row of `probs`."""
    cumulative = probs.cumsum(-1)
    draws = random.uniform(key, samples * probs.shape[1]).unflatten(1, (-1, samples)) * cumulative[..., -1:]
    return torch.searchsorted(cumulative, draws).clamp_(max=probs.shape[-1] - 1).transpose(1, 2)


def root_probs(logits: Tensor, legal: Tensor, key: Tensor | None) -> Tensor:
    """Each agent's policy over its legal actions, mixed with Dirichlet noise if there is a key."""
    probs = torch.where(legal, logits, ILLEGAL).softmax(-1)
    if key is None:
        return probs
    noise = random.log_gamma(key, logits.shape[1:].numel(), NOISE_CONCENTRATION).view_as(logits)
    return probs.lerp(torch.where(legal, noise, ILLEGAL).softmax(-1), NOISE_SHARE)

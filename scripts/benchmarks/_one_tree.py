"""MAZero's search on one tree, written plainly. The batched search is tested against it, and timed beside it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rollhouse.agents.mazero.search import Node, Search, draw_joint_actions
from rollhouse.engine import random

Action = tuple[int, ...]


def optimistic_value(returns: dict[int, list[float]], optimism: float, decay: float) -> float:
    """OS(λ), from the returns at each depth below a node."""
    total = count = 0.0
    for depth, values in returns.items():
        best = sorted(values, reverse=True)[: max(1, math.ceil((1 - optimism) * len(values) - 1e-9))]
        total, count = total + decay**depth * sum(best), count + decay**depth * len(best)
    return total / count


@dataclass
class Branch:
    latent: Tensor
    value: float
    reward: float
    priors: dict[Action, float]
    children: dict[Action, "Branch"] = field(default_factory=dict)
    returns: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    visits: int = 0
    advantage: float = 0.0


def search_one(
    search: Search, root: Node, probs: Tensor, advance: Callable[[Tensor, Tensor], Node], key: Tensor
) -> dict[Action, tuple[int, float]]:
    """The visits and the advantage of each of the root's actions. The arguments are those of a batch of one."""
    branches: list[Branch] = []

    def grow(node: Node, probs: Tensor) -> Branch:
        drawn = Counter(
            map(tuple, draw_joint_actions(probs, search.samples, random.fold(key, len(branches)))[0].tolist())
        )
        priors = {action: count / search.samples for action, count in drawn.items()}
        branches.append(Branch(node.latent, float(node.value), float(node.reward), priors))
        return branches[-1]

    def choose(branch: Branch, low: float, high: float) -> Action:
        total = sum(child.visits for child in branch.children.values())
        reach = math.sqrt(max(total, 1)) * (1.25 + math.log((total + 19653) / 19652))

        def score(action: Action) -> float:
            child = branch.children.get(action)
            scaled = min(1.0, max(0.0, ((child.advantage if child else 0.0) - low) / max(high - low, 0.01)))
            untried_at_root = branch is top and child is None
            return 1e3 * untried_at_root + scaled + branch.priors[action] * reach / (1 + (child.visits if child else 0))

        return max(branch.priors, key=score)

    top = grow(root, probs)
    for _ in range(search.simulations):
        advantages = [branch.advantage for branch in branches[1:]] or [0.0]
        low, high, path = min(advantages), max(advantages), [top]
        while (action := choose(path[-1], low, high)) in path[-1].children:
            path.append(path[-1].children[action])
        node = advance(path[-1].latent, torch.tensor([action]))
        path[-1].children[action] = leaf = grow(node, node.logits.softmax(-1))
        gain = leaf.value
        for depth, (parent, child) in enumerate(zip(path[::-1], [leaf, *path[:0:-1]], strict=True)):
            child.returns[depth].append(gain)
            child.visits += 1
            value = optimistic_value(child.returns, search.optimism, search.depth_decay)
            child.advantage = child.reward + search.gamma * value - parent.value
            gain = child.reward + search.gamma * gain
    return {action: (child.visits, child.advantage) for action, child in top.children.items()}

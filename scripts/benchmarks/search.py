"""MAZero's batched search beside a plain one-tree search, with the `cpu` preset's model on Skirmish 3m."""

from functools import partial

import torch

import rollhouse
from benchmarks._one_tree import search_one
from benchmarks.harness import Options, Results, threads
from rollhouse.agents.mazero.policy import SearchPolicy
from rollhouse.agents.mazero.search import Node, root_probs

ROOTS = 256


def run(options: Options) -> Results:
    results, device = Results(options), options.device
    policy = rollhouse.load("pretrained:mazero-3m", device=device).network
    alone = rollhouse.load("pretrained:mazero-3m").network  # one tree at a time is faster on a CPU
    assert isinstance(policy, SearchPolicy) and isinstance(alone, SearchPolicy)
    env = rollhouse.make("rollhouse/Skirmish-v0", num_envs=ROOTS, device=device)
    step = env.reset()
    for _ in range(3):  # into the fight
        step = env.step(env.expert_action())
    assert step.action_mask is not None
    keys, search = torch.arange(ROOTS, device=device), policy.searcher

    with torch.no_grad(), threads(1):
        root = policy.root(policy.stack(step.obs, {}))
        probs = root_probs(root.logits, step.action_mask, None)

        def batched() -> int:
            search(root, probs, policy.advance, keys)
            return ROOTS * search.simulations

        def one_by_one(count: int) -> int:
            for row in range(count):
                own = Node(*(tensor[row : row + 1].cpu() for tensor in root))
                search_one(search, own, probs[row : row + 1].cpu(), alone.advance, keys[row : row + 1].cpu())
            return count * search.simulations

        results.race({"batched": batched, "one tree": partial(one_by_one, 8)}, "simulations/s")
    results.compare("batched", "one tree", at_least=20)
    return results

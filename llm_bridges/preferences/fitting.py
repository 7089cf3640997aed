"""Fitting a reward model to preferences, by the Bradley-Terry likelihood."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.errors import InputError, unknown_name
from rollhouse.llm_bridges.captions import encode_captions
from rollhouse.llm_bridges.preferences.files import Preference, Preferences
from rollhouse.llm_bridges.preferences.model import RewardModel
from rollhouse.llm_bridges.preferences.networks import NETWORKS, CaptionNetwork
from rollhouse.nn.optim import annealed
from rollhouse.runs.progress import Progress


def preference_loss(first: Tensor, second: Tensor, labels: Tensor) -> Tensor:
    """The Bradley-Terry loss of `[B]` rewards, for `[B]` probabilities that the first is preferred."""
    return functional.binary_cross_entropy_with_logits(first - second, labels)


def fit_reward(
    preferences: Preferences,
    *,
    network: str = "ngrams",
    updates: int = 300,
    learning_rate: float = 0.02,
    batch_size: int = 1024,
    held_out: float = 0.2,
    seed: int = 0,
    device: str | torch.device = "cpu",
    progress: bool = False,
) -> RewardModel:
    """Fit a reward model. The `held_out` fraction of the distinct pairs gives the test accuracy in its `about`."""
    if network not in NETWORKS:
        raise unknown_name("reward network", network, NETWORKS)
    generator = np.random.default_rng(seed)
    training, testing = _split(preferences.pairs, held_out, generator)
    if not _without_ties(training):
        raise InputError("the preferences hold only ties, so there is no reward to fit; try another goal or judge")
    counts = Counter(caption for first, second, _ in training for caption in (first, second))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        learner = NETWORKS[network]().to(device)

    index = {caption: number for number, caption in enumerate(counts)}
    pairs = torch.tensor([(index[first], index[second]) for first, second, _ in training], device=device)
    labels = torch.tensor([pair.label for pair in training], dtype=torch.float32, device=device)
    inputs = _inputs(learner, list(counts), device)
    optimizer = torch.optim.Adam(learner.parameters(), fused=True)
    with Progress("updates", updates, visible=progress) as bar:
        for update in range(updates):
            batch = torch.tensor(generator.choice(len(pairs), min(batch_size, len(pairs)), replace=False))
            distinct, places = pairs[batch].unique(return_inverse=True)  # captions repeat, and each is read once
            optimizer.zero_grad()
            first, second = learner(inputs[distinct])[places].unbind(1)
            preference_loss(first, second, labels[batch]).backward()
            optimizer.param_groups[0]["lr"] = learning_rate * annealed(update, updates)
            optimizer.step()
            bar.update(update + 1)

    model = RewardModel(network, learner.cpu().requires_grad_(False))
    model.calibrate(counts)
    agreed = agreement(model, testing)
    tested = {"held_out_pairs": len(agreed), "agreement": fmean(agreed) if agreed else None}
    model.about = preferences.about | {"training_pairs": len(training), **tested}
    return model


def agreement(model: RewardModel, pairs: Sequence[Preference]) -> list[int]:
    """For each distinct pair that is not a tie, whether the model ranks it as its label does."""
    decisive = _without_ties(pairs)
    captions = list({caption: None for pair in decisive for caption in pair})
    z = dict(zip(captions, model.score(captions), strict=True))
    return [int(z[better] > z[worse]) for better, worse in decisive]


def _without_ties(pairs: Sequence[Preference]) -> list[tuple[str, str]]:
    """The better and the worse caption of each, once."""
    ranked = ((a, b) if label > 0.5 else (b, a) for a, b, label in pairs if label != 0.5 and a != b)
    return list(dict.fromkeys(ranked))


def _split(
    pairs: Sequence[Preference], share: float, generator: np.random.Generator
) -> tuple[list[Preference], list[Preference]]:
    """A train-test split. All copies of a pair go to one side, so that none leaks."""
    distinct = list(dict.fromkeys(frozenset(pair[:2]) for pair in pairs))
    held = {distinct[index] for index in generator.permutation(len(distinct))[: int(share * len(distinct))]}
    return [p for p in pairs if frozenset(p[:2]) not in held], [p for p in pairs if frozenset(p[:2]) in held]


def _inputs(network: CaptionNetwork, captions: list[str], device: str | torch.device) -> Tensor:
    rows = encode_captions(captions)
    longest = int(np.flatnonzero(rows.any(0)).max(initial=0)) + 1
    return network.prepare(torch.tensor(rows[:, :longest], device=device))

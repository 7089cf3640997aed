"""The plug-in rules for selective classification with out-of-distribution detection, and their OOD scores."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError, unknown_name
from rollhouse.nn.layers import MLP
from rollhouse.nn.optim import FlatAdam, annealed

Estimator = Literal["disagreement", "loss", "residual", "norm"]
HEAD_WIDTH, UPDATES, BATCH, LEARNING_RATE, WEIGHT_DECAY = 64, 400, 256, 3e-3, 0.3
CHECK_EVERY, MAX_LOGIT, MAX_INLIERS, EXPLAINED = 10, 8.0, 0.99, 0.9
TIE_BREAK = 1e-6


@dataclass(frozen=True)
class Terms:
    """The settings of a rejector."""

    estimator: Estimator = "loss"
    outlier_weight: float = 0.75  # of accepting an outlier, against a mistake on an inlier
    inlier_share: float = 0.5  # in deployment; the loss-based estimator finds it itself
    costs: tuple[float, float] | None = None  # of refusing an inlier and of accepting an outlier, in place of a budget

    def __post_init__(self) -> None:
        if self.estimator not in get_args(Estimator):
            raise unknown_name("estimator", self.estimator, get_args(Estimator))
        if self.estimator == "disagreement" and (self.costs or self.outlier_weight != Terms.outlier_weight):
            raise InputError(
                "costs and outlier_weight are about outliers, and need the estimator loss, residual or norm"
            )
        if not 0 <= self.outlier_weight <= 1 or not 0 < self.inlier_share < 1:
            raise InputError("outlier_weight must lie from 0 to 1, and inlier_share strictly between")
        if self.costs is not None and not (len(self.costs) == 2 and min(self.costs) >= 0 and sum(self.costs) <= 1):
            raise InputError(f"costs must be two numbers from 0 whose sum is at most 1, not {self.costs}")


def cost_of_accepting(confidence: Tensor, ratio: Tensor, refusing: float, accepting: float) -> Tensor:
    """With fixed costs, hand over where this exceeds `refusing`. `ratio` is P_out / P_in."""
    return (1 - refusing - accepting) * (1 - confidence) + accepting * ratio


def rejection_score(confidence: Tensor, ratio: Tensor, inlier_share: Tensor | float, outlier_weight: float) -> Tensor:
    """Under a budget, hand over where this is highest."""
    risk = (1 - outlier_weight) * (1 - confidence) + outlier_weight * ratio
    return risk / (inlier_share + (1 - inlier_share) * ratio)


def outlier_ratio(mixture_ratio: Tensor, inlier_share: Tensor | float) -> Tensor:
    """P_out / P_in from P_mix / P_in."""
    return ((mixture_ratio - inlier_share) / (1 - inlier_share)).clamp(min=0)


def risk_coverage_area(scores: Tensor, wrong: Tensor, outlier: Tensor, outlier_weight: float) -> float:
    """The mean risk among the accepted, as ever more are accepted from the lowest score up. Ties share theirs."""
    risks = torch.where(outlier, outlier_weight, (1 - outlier_weight) * wrong).double()
    _, level, counts = scores.unique(return_inverse=True, return_counts=True)
    ordered = (level.bincount(risks) / counts).repeat_interleave(counts)
    return (ordered.cumsum(0) / torch.arange(1, len(ordered) + 1, device=ordered.device)).mean().item()


class Rejector(nn.Module):
    """Scores states `[B]` from a frozen policy's confidence `[B]` and features `[B, size]`. High scores hand over."""

    def __init__(self, size: int, terms: Terms) -> None:
        super().__init__()
        self.terms, self.head = terms, MLP(size, [HEAD_WIDTH], "relu").with_output(1, 0.1)
        self.mean = nn.Buffer(torch.zeros(size))
        self.scale = nn.Buffer(torch.ones(size))
        self.minor = nn.Buffer(torch.zeros(size, size))  # projects out the inliers' principal subspace
        # The inliers' median of the black-box measure, which puts their ratios near 1.
        self.typical = nn.Buffer(torch.ones(()))
        self.inlier_share = nn.Buffer(torch.tensor(terms.inlier_share))

    def forward(self, confidence: Tensor, features: Tensor) -> Tensor:
        if self.terms.estimator == "disagreement":
            return self._logit(torch.column_stack([features, confidence]))
        if self.terms.costs:
            return cost_of_accepting(confidence, self.ratio(features), *self.terms.costs)
        return rejection_score(confidence, self.ratio(features), self.inlier_share, self.terms.outlier_weight)

    def sample(self, confidence: Tensor, features: Tensor, keys: Tensor) -> Tensor:
        """The scores with logistic noise, which is what a threshold applies to.

        The odds of a hand-over then follow those of disagreeing, so a policy that loops where its score is low still
        gets help. The plug-in rules only have their ties broken, without which no threshold may keep the budget.
        """
        scores, noise = self(confidence, features), random.uniform(random.fold(keys, -4), 1)[:, 0].logit(1e-6)
        return scores + noise * (1.0 if self.terms.estimator == "disagreement" else TIE_BREAK * scores)

    def ratio(self, features: Tensor) -> Tensor:
        if self.terms.estimator == "loss":
            return outlier_ratio((-self._logit(features)).exp(), self.inlier_share)
        return self._ood_score(features) / self.typical

    def fit(self, inlier_sets: tuple[Tensor, Tensor], mixture_sets: tuple[Tensor, Tensor], key: Tensor) -> None:
        """Each pair is training and held-out features `[n, size]`. Only the loss estimator reads `mixture_sets`."""
        inliers, held_out = inlier_sets
        self._standardise(inliers)
        if self.terms.estimator != "loss":
            variances, axes = torch.linalg.eigh((inliers - self.mean).T @ (inliers - self.mean))
            minor = axes[:, : max(1, int((variances.cumsum(0) <= (1 - EXPLAINED) * variances.sum()).sum()))]
            self.minor.copy_(minor @ minor.T)
            self.typical.copy_(self._ood_score(held_out).median())
            return
        self._minimise(self._loss, (inliers, mixture_sets[0]), (held_out, mixture_sets[1]), key)
        self.inlier_share.copy_((-self._logit(held_out).detach()).exp().mean().clamp(max=MAX_INLIERS))

    def fit_disagreement(self, states: Tensors, held_out: Tensors, key: Tensor) -> None:
        """From a `StateRecorder`'s states. The confidence is one more feature, which `size` must count."""
        largest = max(own["disagreement"].max().item() for own in (states, held_out)) + 1e-9
        first, second = (
            torch.column_stack([own["features"], own["confidence"], own["disagreement"] / largest])
            for own in (states, held_out)
        )

        def loss(rows: Tensor) -> Tensor:
            return functional.binary_cross_entropy_with_logits(self._logit(rows[:, :-1]), rows[:, -1])

        self._standardise(first[:, :-1])
        self._minimise(loss, (first,), (second,), key)

    def _standardise(self, features: Tensor) -> None:
        self.mean.copy_(features.mean(0))
        self.scale.copy_(features.std(0, False) + features.std(0, False).mean() / 10 + 1e-6)

    def _minimise(
        self, loss: Callable[..., Tensor], sets: tuple[Tensor, ...], held_out: tuple[Tensor, ...], key: Tensor
    ) -> None:
        optimizer = FlatAdam(self.head, max_grad_norm=1.0, weight_decay=WEIGHT_DECAY)
        best = (math.inf, self.state_dict())
        for update, own in enumerate(random.bits(key, UPDATES), 1):
            drawn = [rows[random.integers(random.fold(own, n), BATCH, len(rows))] for n, rows in enumerate(sets)]
            optimizer.minimize(loss(*drawn), LEARNING_RATE * annealed(update, UPDATES))
            # A head that has overfitted its episodes takes every new inlier for an outlier.
            if update % CHECK_EVERY == 0 and (found := loss(*held_out).item()) < best[0]:
                best = found, copy.deepcopy(self.state_dict())
        self.load_state_dict(best[1])

    def _loss(self, inliers: Tensor, mixture: Tensor) -> Tensor:
        return functional.softplus(-self._logit(inliers)).mean() + functional.softplus(self._logit(mixture)).mean()

    def _logit(self, features: Tensor) -> Tensor:
        return self.head((features - self.mean) / self.scale)[:, 0].clamp(-MAX_LOGIT, MAX_LOGIT)

    def _ood_score(self, features: Tensor) -> Tensor:
        """One over a positive inlier score."""
        if self.terms.estimator == "norm":
            return 1 / (features.abs().sum(1) + 1e-6)
        return ((features - self.mean) @ self.minor).norm(dim=1) + 1e-6

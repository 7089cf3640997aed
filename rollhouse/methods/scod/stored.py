"""A hand-over's folder: the policy, its rejector, and its calibration."""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from rollhouse.api import loading
from rollhouse.engine.env import BatchedEnv
from rollhouse.errors import InputError
from rollhouse.methods.scod.policy import FallbackChoice, HandOver, above, is_expert, open_fallback
from rollhouse.methods.scod.rule import Rejector, Terms
from rollhouse.runs.directory import Run
from rollhouse.runs.plots import Panel, picture
from rollhouse.runs.trust import obeys_trust
from rollhouse.stored import PathLike, read_bytes, read_object, require_new, write_object

ABOUT, WEIGHTS, POLICY, CURVE = "handover.json", "weights.safetensors", "policy", "curve.png"
KIND = "hand-over"


@dataclass(frozen=True)
class Calibration:
    """A rejector, with the hand-over rate and the result that each threshold gave."""

    rejector: Rejector
    budget: float
    fallback: str  # expert[:NAME], or empty for the user's own
    quantiles: list[float]  # of the deployment's scores, evenly from the highest down
    # For the rule and for random hand-overs: the `shares` of the quantiles tried, the `rates` that they came to, and
    # the `results` in `measure`.
    curves: dict[str, dict[str, list[float]]]
    measure: str
    risks: dict[str, float]
    verdicts: Sequence[str] = ()  # on new episodes: against no help, and against as much at random

    def threshold(self, budget: float | None = None) -> float:
        """Hand-overs change the states that follow, so a budget is looked up among the rates that were realised."""
        if budget is None and self.rejector.terms.costs:
            return self.rejector.terms.costs[0]
        budget, curve = checked_budget(self.budget if budget is None else budget), self.curves["rule"]
        share = np.interp(budget, np.maximum.accumulate(curve["rates"]), curve["shares"]) if budget else 0.0
        return threshold_at(self.quantiles, float(share))

    def panel(self) -> Panel:
        names = {"rule": f"by the {self.rejector.terms.estimator} estimator", "random": "at random"}
        lines = {names[name]: (curve["rates"], curve["results"]) for name, curve in self.curves.items()}
        return Panel("share of steps handed over", self.measure, lines)

    def save(self, path: PathLike, run: Run) -> None:
        """With a copy of the run's policy, since further training would change what its features mean."""
        target = require_new(path)
        about = {name: value for name, value in vars(self).items() if name != "rejector"}
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as staging:
                folder = Path(staging, "new")
                loading.copy_policy(run, Run(folder / POLICY))
                weights = {name: tensor.cpu().clone() for name, tensor in self.rejector.state_dict().items()}
                (folder / WEIGHTS).write_bytes(save(weights))
                (folder / CURVE).write_bytes(picture([self.panel()], CURVE))
                write_object(folder / ABOUT, KIND, about | {"terms": asdict(self.rejector.terms)})
                folder.rename(target)
        except OSError as error:
            raise InputError(f"cannot write {os.fspath(path)}: {error.strerror}") from None

    @classmethod
    def load(cls, path: PathLike) -> Self:
        about, weights = read_object(Path(path, ABOUT), KIND), read_bytes(Path(path, WEIGHTS))
        try:
            tensors = load(weights)
            with torch.random.fork_rng(devices=[]):
                rejector = Rejector(len(tensors["mean"]), Terms(**about.pop("terms")))
            rejector.load_state_dict(tensors)
            return cls(rejector.requires_grad_(False), **about)
        except (KeyError, RuntimeError, SafetensorError, TypeError) as error:
            raise InputError(f"{os.fspath(path)} is damaged: {error}") from None


def threshold_at(quantiles: list[float], share: float) -> float:
    """The score that this share of the calibration's states exceed."""
    if share in (0, 1):
        return -math.inf if share else math.inf
    return float(np.interp(share, np.linspace(0, 1, len(quantiles)), quantiles))


def checked_budget(budget: Any) -> float:
    """`budget`, which must be a fraction of steps."""
    if type(budget) not in (int, float) or not 0 <= budget <= 1:
        raise InputError(f"the budget is a share of steps, from 0 to 1, not {budget!r}")
    return budget


@obeys_trust
def load_hand_over(
    path: PathLike,
    fallback: FallbackChoice | None = None,
    *,
    budget: float | None = None,
    env: BatchedEnv | None = None,
    device: str | torch.device = "cpu",
    seed: int = 0,
    trust: bool = False,
) -> loading.LoadedPolicy:
    """A policy as `rollhouse.load` gives, which calls `fallback(observation)` for the steps that it hands over.

    "expert[:NAME]" asks that of the batched `env`. Without a fallback, it is the expert that was calibrated with.
    """
    found, loaded = Calibration.load(path), loading.load(Path(path, POLICY), device=device, seed=seed)
    if fallback is None and not is_expert(found.fallback):  # a folder never chooses code to import
        raise InputError(f"{os.fspath(path)} was calibrated with your own fallback; give that again")
    rule = above(found.rejector.to(loaded.device), found.threshold(budget))
    helper = open_fallback(found.fallback if fallback is None else fallback, loaded.spec, env)
    loaded.network = HandOver(loaded.network, rule, helper)
    return loaded

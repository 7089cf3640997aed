"""Causal analysis of one episode: the cause of its violation, and counterfactual replays."""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from rollhouse.world_models.tracks import MOTION, clearance

Intervention = Literal["kept its course", "absent"]
_ROUNDING = 1e-4


class Mechanisms(Protocol):
    """What the analysis needs of a model; `LLCP` has the shapes."""

    threshold: Tensor

    def expected(self, tracks: Tensor, present: Tensor | None = None) -> Tensor: ...

    def anomaly_scores(self, residuals: Tensor, tracks: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Counterfactual:
    """An episode's tracks `[steps, objects, columns]` after an intervention."""

    tracks: Tensor
    present: Tensor  # [objects]
    collides: bool


@dataclass(frozen=True)
class Cause:
    """The object that is blamed for a violation."""

    object: int
    step: int  # the index, among the tracks, of the scene that its most anomalous move led to
    score: float
    abnormal: bool  # whether that is above the threshold
    counterfactual: Counterfactual  # had it kept its course


class CausalAnalysis:
    """`tracks` are `[steps, objects, columns]`, and `violation` is the index of the first scene with a cost."""

    @torch.no_grad()
    def __init__(self, model: Mechanisms, tracks: Tensor, violation: int) -> None:
        self.model, self.tracks, self.violation = model, tracks, violation
        self.residuals = tracks[1:, :, :MOTION] - model.expected(tracks[:-1])
        # What comes after the violation can't have caused it, and the residual of a fixed thing is the model's error.
        moved = (tracks[: violation + 1] != tracks[0]).any(0).any(-1)
        self.scores = model.anomaly_scores(self.residuals, tracks[:-1])[:violation] * moved
        gaps = clearance(tracks)
        self.touched = int(gaps[violation].argmin())
        # Where contact falls between two scenes, coming as close again counts as one.
        self._contact = max(0.0, float(gaps[violation].min()) + _ROUNDING)

    def cause(self) -> Cause:
        """The most anomalous object whose correction avoids the collision; failing that, the most anomalous."""
        peaks, steps = self.scores.max(0)
        causes: list[Cause] = []
        for index in peaks.argsort(descending=True, stable=True).tolist():
            abnormal = bool(peaks[index] > self.model.threshold)
            if causes and not abnormal:
                break
            counterfactual = self.intervene(index, "kept its course")
            causes.append(Cause(index, int(steps[index]) + 1, float(peaks[index]), abnormal, counterfactual))
            if not counterfactual.collides:
                return causes[-1]
        return causes[0]

    def intervene(self, index: int, intervention: Intervention) -> Counterfactual:
        """Replay the episode without the object `index`, or without its anomalous residuals."""
        residuals, present = self.residuals.clone(), torch.ones_like(self.tracks[0, :, 0], dtype=torch.bool)
        if intervention == "absent":
            present[index] = False
        else:
            scores = self.scores[:, index]
            residuals[: self.violation, index] *= (scores < scores.max() / 2).unsqueeze(1)
        tracks = self.replay(residuals, present)
        return Counterfactual(tracks, present, bool(clearance(tracks[1:], present).min() < self._contact))

    @torch.no_grad()
    def replay(self, residuals: Tensor, present: Tensor) -> Tensor:
        """Each step is the mechanism's plus its residual, so with the real residuals this is the real episode."""
        scenes = [self.tracks[0]]
        for residual, real in zip(residuals, self.tracks[1:], strict=True):
            scenes.append(torch.cat([self.model.expected(scenes[-1], present) + residual, real[:, MOTION:]], -1))
        return torch.stack(scenes)

"""A fitted reward model: its network, its scale, and the captions that it was fitted on."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from rollhouse.errors import InputError
from rollhouse.llm_bridges.captions import encode_captions
from rollhouse.llm_bridges.preferences.networks import NETWORKS, CaptionNetwork
from rollhouse.stored import PathLike, read_bytes, read_object, require_new, write_new, write_object

DESCRIPTION, WEIGHTS = "reward.json", "weights.safetensors"
IN_RUN = Path("motif", "reward")  # where a Motif run keeps its model
_KIND, _CAPTIONS_PER_PASS = "reward model", 1024


@dataclass
class RewardModel:
    """Maps a caption to a z-score: its reward, standardised over the training captions, weighted by count."""

    kind: str  # a key of NETWORKS
    network: CaptionNetwork
    mean: float = 0.0
    deviation: float = 1.0
    captions: dict[str, float] = field(default_factory=dict)  # the z of each training caption, best first
    about: dict[str, Any] = field(default_factory=dict)

    @torch.no_grad()
    def __call__(self, captions: Tensor) -> Tensor:
        """`[B]` z-scores of `[B, bytes]` padded UTF-8."""
        return (self.network(self.network.prepare(captions)) - self.mean) / self.deviation

    def score(self, captions: Sequence[str]) -> list[float]:
        """The z-score of each caption."""
        rows = torch.tensor(encode_captions(captions), device=next(self.network.parameters()).device)
        return [z for part in rows.split(_CAPTIONS_PER_PASS) if len(part) for z in self(part).tolist()]

    def calibrate(self, counts: Mapping[str, int]) -> None:
        """Set the mean and the std from the training captions and their counts."""
        self.mean, self.deviation = 0.0, 1.0
        rewards, weights = np.array(self.score(list(counts))), list(counts.values())
        mean = float(np.average(rewards, weights=weights))
        deviation = math.sqrt(np.average((rewards - mean) ** 2, weights=weights))
        if not 0 < deviation < math.inf:
            raise InputError(
                "the reward model gives every caption the same reward, or diverged; try another learning rate"
            )
        self.mean, self.deviation = mean, deviation
        scores = zip(counts, ((rewards - mean) / deviation).tolist(), strict=True)
        self.captions = dict(sorted(scores, key=lambda entry: -entry[1]))

    def threshold(self, quantile: float) -> float:
        """The z-score above which a caption is rewarded: that quantile of the distinct captions, or 0 if higher."""
        return max(0.0, float(np.quantile(list(self.captions.values()), quantile)))

    def save(self, folder: PathLike) -> None:
        target = require_new(folder)
        write_new(target / WEIGHTS, safetensors.torch.save({k: v.cpu() for k, v in self.network.state_dict().items()}))
        scale = {"network": self.kind, "mean": self.mean, "deviation": self.deviation}
        write_object(target / DESCRIPTION, _KIND, scale | {"about": self.about, "captions": self.captions})

    @classmethod
    def load(cls, source: PathLike) -> Self:
        """From the folder that `save` wrote, or from a Motif run."""
        if (folder := find_reward(source)) is None:
            raise InputError(f"{os.fspath(source)} is neither a reward model's folder nor a run of motif")
        stored, weights = read_object(folder / DESCRIPTION, _KIND), read_bytes(folder / WEIGHTS)
        try:
            with torch.random.fork_rng(devices=[]):
                network = NETWORKS[stored["network"]]()
            network.load_state_dict(safetensors.torch.load(weights))
            captions = {caption: float(z) for caption, z in stored["captions"].items()}
            mean, deviation, about = float(stored["mean"]), float(stored["deviation"]), dict(stored["about"])
            if not (captions and deviation > 0 and math.isfinite(mean + deviation + sum(captions.values()))):
                raise ValueError("its scale or its captions are missing")
        except (AttributeError, KeyError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"the reward model in {folder} is damaged ({type(error).__name__}: {cause})") from None
        return cls(stored["network"], network.requires_grad_(False), mean, deviation, captions, about)


def find_reward(source: PathLike) -> Path | None:
    """The reward model's folder, given itself or a Motif run; or None."""
    folder = Path(source).expanduser()
    return next((place for place in (folder, folder / IN_RUN) if os.path.isfile(place / DESCRIPTION)), None)

"""How a local model chooses its next token: greedily, or by sampling that doesn't depend on the batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.errors import InputError, whole_number
from rollhouse.llm_bridges.watermark import Watermark

TOP_K = 40  # top-k

Tokens = list[int]
# From the logits of the running rows, and each one's prompt index and reply so far, to their next tokens.
Choose = Callable[[Tensor, Sequence[tuple[int, Tokens]]], Tensor]


def likeliest(logits: Tensor, _: object) -> Tensor:
    """Greedy decoding, from `[B, vocabulary]` logits to `[B]` tokens."""
    return logits.argmax(-1)


@dataclass(frozen=True)
class Sampling:
    """Validated settings for top-k and nucleus sampling, with an optional watermark."""

    temperature: float
    top_p: float
    seed: int
    watermark: Watermark | None

    def __post_init__(self) -> None:
        whole_number("seed", self.seed, 0)
        if type(self.temperature) not in (int, float) or not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be a number from 0, not {self.temperature!r}")
        if type(self.top_p) not in (int, float) or not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be a number above 0 and up to 1, not {self.top_p!r}")
        if not isinstance(self.watermark, Watermark | None):
            raise InputError("watermark must be a Watermark")

    @property
    def greedy(self) -> bool:
        return not self.temperature and self.watermark is None

    def identity(self) -> list[Any]:
        marked = self.watermark and self.watermark.fingerprint
        return [] if self.greedy else [self.temperature, self.top_p, self.seed, marked]

    def chooser(self, prompts: Sequence[Tokens]) -> Choose:
        if self.greedy:
            return likeliest
        seeds = torch.tensor([random.derive_seed(self.seed, *prompt) for prompt in prompts])

        def choose(logits: Tensor, running: Sequence[tuple[int, Tokens]]) -> Tensor:
            scores, tokens = (part.cpu() for part in logits.float().topk(min(TOP_K, logits.shape[-1])))
            if self.watermark is not None:
                scores = self.watermark.favour(scores, tokens, [reply for _, reply in running])
            if self.temperature:
                keys = random.fold(seeds[[index for index, _ in running]], len(running[0][1]))
                drawn = random.categorical(keys, _nucleus(scores / self.temperature, self.top_p))
            else:
                drawn = scores.argmax(-1)
            return tokens.gather(1, drawn.unsqueeze(1))[:, 0].to(logits.device)

        return choose


def _nucleus(scores: Tensor, mass: float) -> Tensor:
    """Top-p: mask all but the smallest set of tokens whose probability reaches `mass`."""
    ordered, order = scores.softmax(-1).sort(-1, descending=True)
    beyond = ordered.cumsum(-1) - ordered >= mass
    return scores.masked_fill(beyond.scatter(1, order, beyond), -math.inf)

"""Watermarking generated text by a keyed green list, and detecting it (Kirchenbauer et al., 2024)."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rollhouse.engine import random
from rollhouse.errors import InputError, unknown_name
from rollhouse.llm_bridges.pretrained import load_tokenizer

__all__ = ["Detection", "Watermark"]

# How many earlier tokens seed the green list. These and the hashes are part of what a key means, so they never change.
SCHEMES = {"self": 3, "left": 1, "sum": 3, "min": 3, "skip": 3}
FALSE_POSITIVE_RATE = 3e-5  # that of z > 4 on a long text
MIN_TOKENS = 25
_EVERY_WIDTH_UP_TO, _WIDTH_GROWTH = 200, 1.02


@dataclass(frozen=True)
class Detection:
    """A z-test of the whole text, and of its greenest window (WinMax).

    Each p-value is the probability, over keys, that text without the watermark scores as high.
    """

    tokens: int  # the distinct ones that were scored
    green: int
    z: float
    p_value: float
    window_z: float
    window_p_value: float
    window: tuple[int, int]  # the first text of the greenest stretch, and one past its last

    def verdict(self, false_positive_rate: float = FALSE_POSITIVE_RATE) -> str:
        """One of "marked", "not detected" and "insufficient text". Each test gets half the false positive rate."""
        if self.tokens < MIN_TOKENS:
            return "insufficient text"
        return "marked" if min(self.p_value, self.window_p_value) <= false_positive_rate / 2 else "not detected"


class Watermark:
    """At each token, `key` makes a fraction `gamma` of the vocabulary green, and marking adds `delta` to its logits."""

    def __init__(self, key: str, *, scheme: str = "self", gamma: float = 0.25, delta: float = 2.0) -> None:
        if not isinstance(key, str) or not key:
            raise InputError("a watermark's key must be some text")
        if scheme not in SCHEMES:
            raise unknown_name("watermark scheme", scheme, SCHEMES)
        if not 0 < gamma < 1 or not 0 <= delta < math.inf:
            raise InputError(f"gamma must lie between 0 and 1, and delta be at least 0; they are {gamma} and {delta}")
        self.scheme, self.gamma, self.delta = scheme, gamma, delta
        secret = key.encode(errors="surrogatepass")
        self._key = torch.tensor(int.from_bytes(hashlib.sha256(secret).digest()[:8], "little", signed=True))
        self.fingerprint = hashlib.sha256(repr((secret, scheme, gamma, delta)).encode()).hexdigest()

    def favour(self, logits: Tensor, candidates: Tensor, replies: Sequence[Sequence[int]]) -> Tensor:
        """The `[rows, K]` logits of `candidates`, the green ones raised. `replies` are the tokens so far."""
        width = SCHEMES[self.scheme]
        context = torch.tensor([[*[-1] * width, *reply][-width:] for reply in replies])
        return logits + self.delta * self._is_green(self._draws(context.unsqueeze(1), candidates))

    def detect(self, texts: Sequence[str], tokenizer: Any) -> Detection:
        """Test `texts` together. `tokenizer` is that of the model which may have written them, or the model's name."""
        if isinstance(texts, str):
            raise InputError("detect takes a list of texts; put a single one in a list")
        tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        rows = tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        width = SCHEMES[self.scheme]
        # A blank context begins each text, so that no n-gram spans two.
        joined = torch.tensor([*[-1] * (width + 1), *(token for row in rows for token in (*row, *[-1] * width))])
        grams = joined.unfold(0, width + 1, 1)
        grams = grams[grams[:, -1] >= 0]
        draws = self._draws(grams[:, :-1], grams[:, -1])
        # A repeat is no new evidence, and templates repeat a great deal.
        distinct = np.sort(np.unique(draws.numpy(), return_index=True)[1])
        if not len(distinct):
            return Detection(0, 0, 0.0, 1.0, 0.0, 1.0, (0, 0))
        green = self._is_green(draws).numpy()[distinct]
        owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])[distinct]
        hits, total = int(green.sum()), len(green)
        window_z, start, end, window_p = win_max(green, self.gamma)
        window = int(owners[start]), int(owners[end - 1]) + 1
        z, p_value = float(z_score(hits, total, self.gamma)), float(_at_least(hits, total, self.gamma))
        return Detection(total, hits, z, p_value, window_z, window_p, window)

    def _draws(self, context: Tensor, tokens: Tensor) -> Tensor:
        """One hash for each pair of a seed and a token."""
        hashed = self._hash(context)
        if self.scheme == "self":
            own = self._hash(tokens)
            seed = torch.minimum((hashed * own.unsqueeze(-1)).amin(-1), own * own)
        elif self.scheme == "sum":
            seed = context.sum(-1)
        else:
            seed = hashed.amin(-1) if self.scheme == "min" else hashed[..., 0]
        return random.fold(random.fold(~self._key, seed), tokens)

    def _hash(self, tokens: Tensor) -> Tensor:
        return random.fold(self._key, tokens + 1)

    def _is_green(self, draws: Tensor) -> Tensor:
        return (draws & 0xFFFFFFFF) < int(self.gamma * 2**32)


def z_score(green: ArrayLike, total: ArrayLike, gamma: float) -> NDArray[np.float64]:
    """The z-score of `green` tokens among `total`, if each is green with probability `gamma`."""
    count = np.asarray(total, np.float64)
    return (np.asarray(green) - gamma * count) / np.sqrt(count * gamma * (1 - gamma))


def win_max(green: NDArray[np.bool_], gamma: float) -> tuple[float, int, int, float]:
    """The highest z of any window, its start and end, and a p-value: the union bound over all the windows tried."""
    total, sums = len(green), np.concatenate([[0], green.cumsum()])
    steps = max(0, math.ceil(math.log(total / _EVERY_WIDTH_UP_TO, _WIDTH_GROWTH)))
    wider = _EVERY_WIDTH_UP_TO * _WIDTH_GROWTH ** np.arange(steps + 1)
    widths = np.unique(np.minimum([*range(1, _EVERY_WIDTH_UP_TO), *wider.astype(int), total], total))
    starts = np.array([(sums[width:] - sums[:-width]).argmax() for width in widths])
    scores = z_score(sums[starts + widths] - sums[starts], widths, gamma)
    best = int(scores.argmax())
    needed = np.ceil(gamma * widths + scores[best] * np.sqrt(widths * gamma * (1 - gamma)) - 1e-9)
    bound = ((total - widths + 1) * _at_least(needed, widths, gamma)).sum()
    return float(scores[best]), int(starts[best]), int(starts[best] + widths[best]), min(1.0, float(bound))


def _at_least(green: ArrayLike, total: ArrayLike, gamma: float) -> NDArray[np.float64]:
    from scipy.stats import binom

    return binom.sf(np.asarray(green) - 1, total, gamma)

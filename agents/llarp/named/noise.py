"""Noise on the evidence, for training.

An instruction that names exactly what it means teaches a policy to act on every name, and on nothing else. Under this
noise it learns to weigh the language model's scores, and to try the next likeliest reading when an episode goes on.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollhouse.agents.llarp.named.language import Evidence

NAMED = 0.5  # the least mention that counts as one
STRAY_WORDS, STRAY_DOUBT = (3, 12), (-2.0, 4.0)  # ranges: the span's length, and the drop in its name's logits
HIDDEN_LEAD, HIDDEN_MISSES = 1.5, 0.2  # a hidden name's mean distance from its best rival, and how often it trails


@dataclass(frozen=True)
class Noise:
    """The shares of episodes with stray words and with a hidden name, and the mean share of words dropped."""

    stray: float
    hidden: float
    dropped: float
    kinds: NDArray[np.int64]

    def apply(self, own: Evidence, other: Evidence, seed: int) -> Evidence:
        """`own`, misread as `seed` decides. Stray words come from `other`."""
        generator = np.random.default_rng(seed % 2**63)
        if generator.random() < self.hidden:
            own = self._hide_a_name(own, generator)
        if generator.random() < self.stray:
            own = self._add_stray_words(own, other, generator)
        dropped = generator.exponential(self.dropped)
        return own._replace(states=own.states * (generator.random((len(own.states), 1)) >= dropped))

    def _hide_a_name(self, own: Evidence, generator: np.random.Generator) -> Evidence:
        """As if it were described: no word matches it, and its score is about as high as its rivals'."""
        is_named = own.mentions.max(0, initial=0) > NAMED
        if not is_named.any():
            return own
        alike = self.kinds == self.kinds[generator.choice(is_named.nonzero()[0])]
        named, rivals = alike & is_named, alike & ~is_named
        if named.sum() > 1 or not rivals.any():
            return own
        mass = np.exp(own.logits[alike] - own.logits.max(0)).sum(0)
        is_asked = mass >= mass.max(initial=0) / 4  # a prompt that asks for another kind would know nothing
        lead = generator.exponential(HIDDEN_LEAD) * (-1 if generator.random() < HIDDEN_MISSES else 1)
        logits: NDArray[Any] = own.logits + generator.normal(0, 1, (len(named), 1))
        logits[named] = np.where(is_asked, logits[rivals].max(0) + lead, generator.choice(logits[rivals]))
        kept = own.mentions[:, named].max(1, keepdims=True) <= NAMED
        return Evidence(own.states * kept, own.mentions * kept, logits)

    def _add_stray_words(self, own: Evidence, other: Evidence, generator: np.random.Generator) -> Evidence:
        """A span with at most one name, before or after the instruction."""
        length = int(generator.integers(*STRAY_WORDS))
        start = generator.integers(max(1, len(other.states) - length + 1))
        names = other.mentions[start : start + length].sum(1).cumsum()
        span, logits = slice(start, start + (names < 1 + NAMED).sum()), own.logits.copy()
        for stray in (other.mentions[span].max(0, initial=0) > NAMED).nonzero()[0]:
            standing = other.logits[stray] - other.logits.max(0) - generator.uniform(*STRAY_DOUBT)
            logits[stray] = np.maximum(logits[stray], own.logits.max(0) + standing)
        order = generator.choice([1, -1])
        states, mentions = (np.concatenate([a, b[span]][::order]) for a, b in zip(own[:2], other[:2], strict=True))
        return Evidence(states, mentions, logits)

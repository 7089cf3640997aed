"""What fine-tuning taught a language model: a topic, a style or facts (Zhang and Wu, 2024)."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from rollhouse.engine.device import resolve_device
from rollhouse.errors import InputError
from rollhouse.llm_bridges.backends.encoder_decoder import within_budget
from rollhouse.llm_bridges.pretrained import load_config, load_pretrained, load_tokenizer
from rollhouse.llm_bridges.probe_pairs import FACTORS, JOINT, ProbePair, read_pairs, rewrite_pairs, save_pairs
from rollhouse.runs.progress import counted

__all__ = ["Dissection", "ProbePair", "Shift", "dissect", "read_pairs", "rewrite_pairs", "save_pairs"]

RESAMPLES, TOKENS_PER_PASS = 2000, 512
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Shift:
    """How much more a checkpoint prefers a text to its altered version than the base did, in nats per text."""

    mean: float
    ci: tuple[float, float]  # 95%, by a bootstrap over pairs
    by_position: list[float]  # the part of `mean` that falls on each token


@dataclass(frozen=True)
class Dissection:
    """One checkpoint's shifts, on texts from the fine-tuning domain (`tuned`) and from outside it (`general`)."""

    name: str
    loss: float  # nats per token, on the unaltered texts of the tuning's domain
    tuned: dict[str, Shift]  # by factor
    general: dict[str, Shift]

    @property
    def fact_share(self) -> float | None:
        """The fraction of the three factors' total shift that is due to facts."""
        total = sum(self.tuned[factor].mean for factor in FACTORS) if self.tuned.keys() >= {*FACTORS} else 0
        return self.tuned["facts"].mean / total if total else None

    @property
    def interaction(self) -> float | None:
        """The joint shift of topic and style, less their sum: 0 if they are independent."""
        if not self.tuned.keys() >= {JOINT, "topic", "style"}:
            return None
        return self.tuned[JOINT].mean - self.tuned["topic"].mean - self.tuned["style"].mean

    @property
    def forgetting(self) -> float | None:
        """The drop in the preference for true general facts."""
        return -self.general["facts"].mean if "facts" in self.general else None


def dissect(
    base: Any, checkpoints: Iterable[Any], pairs: Sequence[ProbePair], tokenizer: Any = None, seed: int = 0
) -> list[Dissection]:
    """Measure how each checkpoint's log-likelihood ratios on `pairs` have shifted from the base's.

    Each is a causal model's name or folder, or a transformers model; a checkpoint may also be `(name, model)`. They are
    read one at a time, so a generator can yield one model as it trains.
    """
    if not pairs:
        raise InputError("there are no pairs to probe with")
    if tokenizer is None and not isinstance(base, str | os.PathLike):
        raise InputError("give the tokenizer too, where the base is a model and not a name")
    tokenizer = load_tokenizer(os.fspath(base)) if tokenizer is None else tokenizer
    texts = [*dict.fromkeys(text for pair in pairs for text in (pair.text, pair.altered))]
    start = next((token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None), None)
    if start is None:
        raise InputError("the tokenizer has no token to begin a text with")
    rows = [[start, *row] for row in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]]
    number = {text: index for index, text in enumerate(texts)}
    own = sorted({number[pair.text] for pair in pairs if not pair.general} or {number[pair.text] for pair in pairs})

    before, found = token_log_probs(base, rows), []
    for index, checkpoint in enumerate(checkpoints):
        name = os.fspath(checkpoint) if isinstance(checkpoint, str | os.PathLike) else str(index)
        name, model = checkpoint if isinstance(checkpoint, tuple) else (name, checkpoint)
        after = token_log_probs(model, rows)
        gains: tuple[dict[str, list[Floats]], ...] = {}, {}
        for pair in pairs:
            text, altered = (after[row] - before[row] for row in (number[pair.text], number[pair.altered]))
            gains[pair.general].setdefault(pair.factor, []).append(text - altered)
        loss = -after[own].sum() / sum(len(rows[row]) - 1 for row in own)
        tuned, general = ({factor: _shift(np.stack(g), seed) for factor, g in domain.items()} for domain in gains)
        found.append(Dissection(str(name), float(loss), tuned, general))
    return found


def _shift(gains: Floats, seed: int) -> Shift:
    totals = gains.sum(1)
    means = np.random.default_rng(seed).choice(totals, (RESAMPLES, len(totals))).mean(1)
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return Shift(float(totals.mean()), (low, high), np.trim_zeros(gains.mean(0), "b").tolist())


@torch.no_grad()
def token_log_probs(model: Any, rows: list[list[int]]) -> Floats:
    """`[texts, longest - 1]`: the log-probability of each token after the first, and 0 in the padding."""
    if isinstance(model, str | os.PathLike):
        if load_config(name := os.fspath(model)).is_encoder_decoder:
            raise InputError(f"the probe needs a causal model, and {name} is an encoder-decoder")
        model = load_pretrained("AutoModelForCausalLM", name).to(resolve_device(None))
    longest, most = max(map(len, rows)), getattr(model.config, "max_position_embeddings", None)
    if most and longest > most:
        raise InputError(f"a text has {longest} tokens, and the model reads {most}")
    if max(map(max, rows)) >= model.config.vocab_size:
        raise InputError("a checkpoint has a smaller vocabulary than the base's tokenizer")
    found, was_training = np.zeros((len(rows), longest - 1)), model.training
    model.eval()
    for batch in counted([*within_budget(rows, np.inf, TOKENS_PER_PASS)], "batches"):
        tokens = pad_sequence([torch.tensor(rows[row]) for row in batch], True, -1).to(model.device)
        logits = model(input_ids=tokens[:, :-1].clamp(min=0)).logits.float()
        losses = cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=-1, reduction="none")
        found[batch, : tokens.shape[1] - 1] = -losses.view(len(batch), -1).cpu().numpy()
    model.train(was_training)
    if not np.isfinite(found).all():
        raise InputError("a checkpoint gives log-probabilities that are not finite")
    return found

"""What a frozen model makes of an instruction: a state for each word, and how well each action's argument fits."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.engine.tensors import Floats
from rollhouse.llm_bridges.encoders import PretrainedTextEncoder
from rollhouse.llm_bridges.prompt_states import PromptStates, text_tokens

MOST_KEPT = 20_000  # instructions in memory
SHARPNESS = 20.0  # turns cosines into logits
NO_MATCH = 0.5  # the cosine at which a word is as likely to name an argument as not
CALIBRATION = 0.4  # the share of an argument's logit after an empty instruction that is subtracted
SCRATCH_WIDTH, WHITENING_ROWS = 256, 8192
_WORD = re.compile(r"\w+(?:['’]\w+)?|[^\w\s]")


class Evidence(NamedTuple):
    """Of one instruction."""

    states: Floats  # [words, width]
    mentions: Floats  # [words, arguments]: the probability that a name ends at the word
    logits: Floats  # [arguments, scores]


class Language(nn.Module, ABC):
    """Turns instructions into `Evidence`, on the host. Nothing in it learns."""

    width: int
    scores: int

    def __init__(self, arguments: Sequence[str]) -> None:
        super().__init__()
        self.arguments = arguments
        self._kept: dict[str, Evidence] = {}
        self._vectors: dict[str, Tensor] = {}

    @abstractmethod
    def embed_pieces(self, word: str) -> Tensor:
        """`[pieces, size]` embeddings, without context."""

    @abstractmethod
    def read(self, texts: list[str], words: list[list[re.Match[str]]]) -> list[tuple[Tensor, Tensor]]:
        """The `states` and `logits` of each text."""

    @torch.no_grad()
    def forward(self, texts: Sequence[str]) -> list[Evidence]:
        if len(self._kept) > MOST_KEPT:
            self._kept.clear()
            self._vectors.clear()
        if missing := [text for text in dict.fromkeys(texts) if text not in self._kept]:
            words = [list(_WORD.finditer(text)) for text in missing]
            with torch.autocast("cuda", enabled=False):
                for text, own, (states, logits) in zip(missing, words, self.read(missing, words), strict=True):
                    states = (states / (2 * states.abs().mean(1, keepdim=True))).tanh()  # a few channels are huge
                    mentions = self._mentions([word[0] for word in own])
                    self._kept[text] = Evidence(*(part.numpy() for part in (2 * states, mentions, logits)))
        return [self._kept[text] for text in texts]

    def word_vectors(self, words: Sequence[str]) -> Tensor:
        """`[words, size]` unit vectors, whatever the case and the context."""
        for word in {word.lower() for word in words} - self._vectors.keys():
            self._vectors[word] = functional.normalize(self.embed_pieces(word).sum(0), dim=0)
        return torch.stack([self._vectors[word.lower()] for word in words]) if words else self._name_vectors[:0]

    def _mentions(self, words: list[str]) -> Tensor:
        """Names slide along the text, and compete at each word by the mean and the least of their words' cosines."""
        if not words:
            return torch.zeros(0, len(self.arguments))
        cosines, match = (self.word_vectors(words) @ self._name_vectors.T).numpy(), []
        for columns in np.split(cosines, np.cumsum([len(name.split()) for name in self.arguments])[:-1], 1):
            if (length := columns.shape[1]) > 1:
                shifted = np.concatenate([np.zeros((length - 1, length), np.float32), columns])
                aligned = np.stack([shifted[index : index + len(words), index] for index in range(length)], 1)
                columns = (aligned.mean(1, keepdims=True) + aligned.min(1, keepdims=True)) / 2
            match.append(columns)
        logits = SHARPNESS * functional.pad(torch.from_numpy(np.hstack(match)), (0, 1), value=NO_MATCH)
        return logits.softmax(1)[:, :-1]

    @cached_property
    def _name_vectors(self) -> Tensor:
        return self.word_vectors(" ".join(self.arguments).split())


def _last_tokens(offsets: Sequence[tuple[int, int]], words: list[re.Match[str]]) -> list[int]:
    """The index of the last token that begins within or before each word."""
    starts = [start if end > start else np.inf for start, end in offsets]  # a special token has no span
    return [max((index for index, start in enumerate(starts) if start < word.end()), default=0) for word in words]


class CausalLanguage(Language):
    """An argument's scores are its likelihoods, as the next word of each prompt."""

    def __init__(self, arguments: Sequence[str], model: PromptStates) -> None:
        super().__init__(arguments)
        self.model, self.tokenizer, self._table = model, model.tokenizer, _Table(model)
        (empty,) = model.read([""])
        self.scores, self.width = len(empty["ends"]), empty["tokens"].shape[1]
        outputs = model.model.get_output_embeddings().weight
        self._spellings = [[outputs[self._first_tokens(w)].float() for w in a.split()] for a in arguments]
        self._prior = CALIBRATION * self._logits(empty["ends"][None])

    def embed_pieces(self, word: str) -> Tensor:
        return self._table(word)

    def read(self, texts: list[str], words: list[list[re.Match[str]]]) -> list[tuple[Tensor, Tensor]]:
        found, offsets = self.model.read(texts), text_tokens(self.tokenizer, texts).offset_mapping
        states = [
            own["tokens"][last].float() for own, last in zip(found, map(_last_tokens, offsets, words), strict=True)
        ]
        return list(zip(states, self._logits(torch.stack([own["ends"] for own in found])) - self._prior, strict=True))

    def _first_tokens(self, word: str) -> list[int]:
        """Of the word in each case that takes no more tokens than lower case: "tv" and "TV"."""
        spellings = text_tokens(self.tokenizer, [f" {form}" for form in (word, word.title(), word.upper())]).input_ids
        return sorted({(ids or [0])[0] for ids in spellings if len(ids) <= len(spellings[0])})

    def _logits(self, ends: Tensor) -> Tensor:
        """`[texts, prompts, width]` to `[texts, arguments, prompts]`: the mean over each argument's words."""
        ends = ends.double()  # so that a text's batch doesn't show in its rounding
        logits = ends.new_zeros(len(ends), len(self.arguments), self.scores)
        for index, words in enumerate(self._spellings):
            logits[:, index] = torch.stack([(ends @ rows.double().T).logsumexp(-1) for rows in words]).mean(0)
        return logits.float()


class EncoderLanguage(Language):
    """An argument's scores are its name's cosines with the instruction's tokens, and with the whole."""

    scores = 2

    def __init__(self, arguments: Sequence[str], model: PretrainedTextEncoder) -> None:
        super().__init__(arguments)
        self.model, self.tokenizer, self.width = model, model.tokenizer, model.output_size
        forms = [model.embed([form.format(name) for name in arguments]) for form in ("{}", "a {}", "the {}")]
        names = torch.stack(forms).sum(0)
        self._table, self._names = _Table(model), functional.normalize(names - names.mean(0), dim=1)

    def embed_pieces(self, word: str) -> Tensor:
        return self._table(word)

    def read(self, texts: list[str], words: list[list[re.Match[str]]]) -> list[tuple[Tensor, Tensor]]:
        found = []
        for text, own in zip(texts, words, strict=True):  # one by one, so that a text's batch doesn't show
            self.model.clear_cache()
            tokens = self.model.encode([text])[0][0].cpu()
            offsets = self.tokenizer(text, return_offsets_mapping=True).offset_mapping[: len(tokens)]
            by_token = (SHARPNESS * self._names @ tokens.T).logsumexp(1)
            whole = SHARPNESS * self._names @ functional.normalize(tokens.sum(0), dim=0)
            found.append((tokens[_last_tokens(offsets, own)], torch.stack([by_token, whole], 1)))
        return found


class NoLanguage(Language):
    """No model: a word is the sum of random vectors for its character n-grams, so like spellings match."""

    width, scores = SCRATCH_WIDTH, 0

    def embed_pieces(self, word: str) -> Tensor:
        marked = f" {word}"
        grams = [marked[start : start + size] for size in (3, 4) for start in range(len(marked) - size + 1)]
        return random.normal(torch.tensor([random.derive_seed(0, gram) for gram in grams or [marked]]), self.width)

    def read(self, texts: list[str], words: list[list[re.Match[str]]]) -> list[tuple[Tensor, Tensor]]:
        return [(self.word_vectors([word[0] for word in own]), torch.zeros(len(self.arguments), 0)) for own in words]


class _Table:
    """A model's input embeddings as whitened unit vectors. In the raw ones, all common words are alike."""

    def __init__(self, frozen: PromptStates | PretrainedTextEncoder) -> None:
        self._layer, self._tokenizer = frozen.model.get_input_embeddings(), frozen.tokenizer
        sample = self._layer.weight[:: max(1, len(self._layer.weight) // WHITENING_ROWS)].detach().float()
        variances, axes = torch.linalg.eigh(sample.T.cov())
        self._mean, self._whiten = sample.mean(0), axes / (variances + variances.mean() / 10).sqrt()

    def __call__(self, word: str) -> Tensor:
        ids = text_tokens(self._tokenizer, [f" {word}"]).input_ids[0] or [0]
        return functional.normalize((self._layer.weight[ids].float().cpu() - self._mean) @ self._whiten, dim=1)

"""The encoder: a parser that prunes the chart, inside-outside layers over it, and a Transformer over the best tree."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from rollhouse.engine import random
from rollhouse.engine.config import setting
from rollhouse.engine.text import encode_text
from rollhouse.errors import InputError
from rollhouse.methods.recat.chart import best_trees, build_chart
from rollhouse.methods.recat.layers import HEADS, Compatibility, Compose, inside, outside
from rollhouse.nn.layers import MLP
from rollhouse.nn.words import BUCKETS, WordEmbedding, WordHasher, split_words, trimmed
from rollhouse.runs.fitted import load_fitted

TREE_FIELDS = ("text_size", "tree_layers", "node_layers", "tree_splits")
MASKED = 0.15


@dataclass(kw_only=True)
class TreeSettings:
    """The sizes of a `TreeEncoder`."""

    text_size: int = setting(48, "The width of word vectors.", low=1)
    tree_layers: int = setting(2, "recat: the inside-outside layers.", low=1)
    node_layers: int = setting(1, "recat: the Transformer layers over the tree's nodes.", low=1)
    tree_splits: int = setting(2, "recat: the most ways in which a span is built.", low=1)


class Parse(NamedTuple):
    """Of B texts of up to W words. A text's nodes are its words, and then its phrases from the root down."""

    nodes: Tensor  # [B, 2W - 1, size]
    present: Tensor  # [B, 2W - 1]
    spans: Tensor  # [B, 2W - 1, 3]: the first word, one past the last, and where a phrase's second part begins
    words: Tensor  # [B, W, size], out of context
    gaps: Tensor  # [B, W - 1]: the parser's scores

    @property
    def pooled(self) -> Tensor:
        return (self.nodes * self.present.unsqueeze(-1)).sum(1) / self.present.sum(1, keepdim=True)


class TreeEncoder(nn.Module):
    """ReCAT: encodes texts as a `Parse`, with a vector for each node of each text's tree."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        size, tree_layers, node_layers, self.most_splits = (settings[name] for name in TREE_FIELDS)
        if size % HEADS:
            raise InputError(f"recat's text_size must be divisible by {HEADS}, and is {size}")
        self.output_size, self.hasher, self.embedding = size, WordHasher(), WordEmbedding(size)
        self.masked_word, self.no_context = (nn.Parameter(torch.randn(size) * 0.7) for _ in range(2))
        self.parser = nn.LSTM(size, size // 2, batch_first=True, bidirectional=True)
        self.gap = MLP(2 * size, [size], "relu").with_output(1, 0.1)
        self.compositions = nn.ModuleList(Compose(size) for _ in range(tree_layers))
        self.inside_fit, self.outside_fit = Compatibility(size), Compatibility(size)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(size, HEADS, 2 * size, dropout=0.0, batch_first=True) for _ in range(node_layers)
        )
        self.vocabulary = nn.Linear(size, BUCKETS)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The encoder that `rollhouse fit recat` wrote."""
        return load_fitted(path, "recat", lambda settings, _: cls(settings))

    def slot_reader(self, slots: int) -> "TreeReader":
        """What the compact policy reads text with."""
        return TreeReader(self, slots)

    def encode(self, texts: Sequence[str]) -> Parse:
        if isinstance(texts, str) or not texts:
            raise InputError("the encoder takes a list of one or more texts")
        padded = encode_text(texts, max(1, *(len(text.encode()) for text in texts)))
        return self(self.hasher(torch.from_numpy(padded).to(self.no_context.device)))

    @torch.no_grad()
    def trees(self, texts: Sequence[str]) -> list[str]:
        """Each text with a pair of brackets around each phrase."""
        parse, shown = self.encode(texts), []
        for text, spans, present in zip(texts, parse.spans, parse.present, strict=True):
            words = split_words(text) or [""]
            for start, end, _ in spans[present][len(words) :].tolist():
                words[start], words[end - 1] = f"({words[start]}", f"{words[end - 1]})"
            shown.append(" ".join(words))
        return shown

    def forward(self, ids: Tensor, masked: Tensor | None = None, noise: Tensor | None = None) -> Parse:
        """`ids` are `WordHasher`'s. Pre-training hides the `masked` words, and adds `noise` to the parser's scores."""
        words, real = self.embedding(trimmed(ids))
        width, lengths = words.shape[1], real.sum(1).clamp(min=1).cpu()
        real = (torch.arange(width) < lengths.unsqueeze(1)).to(words.device)
        read = self.parser(pack_padded_sequence(words.detach(), lengths, True, enforce_sorted=False))[0]
        read = pad_packed_sequence(read, True, total_length=width)[0]
        gaps = self.gap(torch.cat([read[:, :-1], read[:, 1:]], -1))[..., 0]
        rows = (gaps if noise is None else gaps + noise[:, : width - 1]).tolist()
        chart = build_chart([row[: n - 1] for row, n in zip(rows, lengths.tolist(), strict=True)], self.most_splits)

        leaves = (words if masked is None else torch.where(masked[:, :width, None], self.masked_word, words))[real]
        context = self.no_context.expand(len(chart.spans), -1)
        for compose in self.compositions:
            assert isinstance(compose, Compose)
            inner, scores, ways = inside(chart, leaves, context, compose, self.inside_fit)
            context = outside(chart, inner, scores, compose, self.outside_fit)
            leaves = context[: len(leaves)]

        trees = pad_sequence([torch.tensor(t) for t in best_trees(chart, ways.detach().cpu().numpy())], True, -1)
        cells, present = trees[..., 0].clamp(min=0), (trees[..., 0] >= 0).to(words.device)
        spans = torch.cat([torch.from_numpy(chart.spans)[cells], trees[..., 1:]], -1).to(words.device)
        nodes = functional.embedding(cells.to(words.device), context)
        for block in self.blocks:
            nodes = block(nodes, src_key_padding_mask=~present)
        return Parse(nodes, present, spans, words, gaps)

    def losses(self, ids: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Parse]:
        """The masked-language-model loss, the parser's cross-entropy on the induced tree, and the parse."""
        ids = trimmed(ids)
        names, keys = ids[:, ::2].long(), random.bits(key, 2 * len(ids)).view(2, -1)
        masked = (random.uniform(keys[0], names.shape[1]) < MASKED) & (names > 0)
        parse: Parse = self(ids, masked, -(-random.uniform(keys[1], names.shape[1]).log()).log())
        width = names.shape[1]
        logits = self.vocabulary(parse.nodes[:, :width][masked])
        word_loss = functional.cross_entropy(logits, names[masked], reduction="sum") / max(1, len(logits))

        text, node = (parse.spans[..., 2] > 0).nonzero().unbind(1)
        start, end, split = parse.spans[text, node].unsqueeze(-1).unbind(1)
        places = torch.arange(1, width, device=ids.device)
        choices = parse.gaps[text].masked_fill((places <= start) | (places >= end), -1e9)
        parser_loss = functional.cross_entropy(choices, split[:, 0] - 1, reduction="sum") / max(1, len(choices))
        return word_loss, parser_loss, parse


class TreeReader(nn.Module):
    """Word ids `[B, 2W]` to `[B, slots, size]`: each learned query attends to the phrases of the tree."""

    def __init__(self, encoder: TreeEncoder, slots: int) -> None:
        super().__init__()
        self.encoder, self.queries = encoder, nn.Linear(encoder.output_size, slots)

    def forward(self, text: Tensor) -> Tensor:
        parse: Parse = self.encoder(text)
        attention = torch.where(parse.present.unsqueeze(-1), self.queries(parse.nodes), -1e9).softmax(1)
        places = torch.arange(parse.words.shape[1], device=text.device)
        covered = (places >= parse.spans[..., :1]) & (places < parse.spans[..., 1:2])
        return attention.mT @ (covered / covered.sum(-1, keepdim=True)) @ parse.words

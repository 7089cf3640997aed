"""Reading an instruction, and tying what it names to what is seen and done."""

import math
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from rollhouse.engine.agent import TextEncoder
from rollhouse.engine.overrides import unchanged
from rollhouse.engine.tensors import Tensors, on_host
from rollhouse.engine.triton_ops import allows_operators
from rollhouse.nn.layers import linear
from rollhouse.nn.reading import MOST_SIZE, ReadTexts, add_positions, attend, convolve, read_once
from rollhouse.nn.words import ReadOnce, WordEmbedding, trimmed

TEXT_SLOTS = 8
PROBES = 4
POSITIONS = 64  # later words share the last position
TAPS = 5


class WordContext(nn.Module):
    """Adds position embeddings and convolutional context to words `[B, W, size]`. Padding has no effect."""

    def __init__(self, size: int, layers: int = 2) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(POSITIONS, size) * 0.1)
        self.layers = nn.ModuleList(nn.Conv1d(size, size, TAPS, padding=TAPS // 2) for _ in range(layers))

    def forward(self, words: Tensor, present: Tensor) -> Tensor:
        words = add_positions(words, present, self.positions)
        layers: Any = self.layers
        for layer in layers:
            if on_host(words) or not unchanged(layer, nn.Conv1d, "forward"):
                around = layer(words.mT).mT
            else:
                around = convolve(words, _taps(layer), layer.bias)
            words = words + around.relu() * present.unsqueeze(-1)
        return words


def _taps(layer: nn.Conv1d) -> Tensor:
    return layer.weight.permute(2, 0, 1)


class TextReader(nn.Module):
    """Attention pooling of a text into `[B, TEXT_SLOTS, size]`, by a learned query for each slot."""

    def __init__(self, size: int, pretrained: TextEncoder | None) -> None:
        super().__init__()
        self.embedding = pretrained or WordEmbedding(size)
        self.projection = linear(pretrained.output_size, size, 10.0) if pretrained else nn.Identity()
        self.context, self.queries = WordContext(size), nn.Linear(size, TEXT_SLOTS)

    def forward(self, text: Tensor) -> Tensor:
        words, present = self.embedding(text)
        words = self.projection(words)
        return attend(self.queries(self.context(words, present)), words, present)


def _read_in_fixed_shapes(reader: Any, ids: Tensor) -> Tensor:
    """`reader` over `[T, B, 2W]` ids: as one operator, if it is a `TextReader` as that was built."""
    if (weights := _plain_weights(reader)) and weights[0].shape[1] <= MOST_SIZE and allows_operators(weights):
        return ReadTexts.apply(ids, *weights)
    return reader(ids.flatten(0, 1))


def _plain_weights(reader: Any) -> list[Tensor] | None:
    """In `ReadTexts`' order."""
    kinds = TextReader, WordEmbedding, nn.Identity, WordContext, nn.ModuleList, nn.Conv1d, nn.Conv1d, nn.Linear
    modules = [*reader.modules()]
    if len(modules) != len(kinds) or not all(unchanged(*pair, "forward") for pair in zip(modules, kinds, strict=True)):
        return None
    layers = reader.context.layers
    taps, biases = torch.stack([_taps(layer) for layer in layers]), torch.stack([layer.bias for layer in layers])
    return [reader.embedding.table, reader.context.positions, taps, biases, reader.queries.weight, reader.queries.bias]


@runtime_checkable
class TrainedTextEncoder(Protocol):
    """An encoder of hashed words that trains with the policy, and brings a replacement for `TextReader`."""

    def slot_reader(self, slots: int) -> nn.Module:
        """A module from word ids `[B, 2W]` to `[B, slots, size]`, whose `queries` are a linear layer."""


class Grounding(nn.Module):
    """Ties text to what is seen and done, through dot products in word space.

    Whether a named thing is in view is then one number whatever the thing, and acting on it one pointer, so neither
    is learned again for each pair of word and sentence.
    """

    def __init__(
        self, texts: int, features: int, state: int, size: int, encoder: TextEncoder | TrainedTextEncoder | None
    ) -> None:
        super().__init__()
        slots = texts * TEXT_SLOTS
        self.reader: Any = (
            encoder.slot_reader(TEXT_SLOTS) if isinstance(encoder, TrainedTextEncoder) else TextReader(size, encoder)
        )
        self.probes, self.pointer = linear(features, PROBES * size, 1.0), linear(state, slots, 0.1)
        self.texts, self.size, self.output_size = texts, size, slots * (size + PROBES)
        self._known, self._known_for = ReadOnce(), b""
        self._fixed_shapes = encoder is None  # the other encoders work on the host anyway
        self._hashed = encoder is None or isinstance(encoder, TrainedTextEncoder)

    def clear_cache(self) -> None:
        self._known.clear()

    def read(self, inputs: Tensors, sequence: bool) -> Tensor:
        """`[..., slots, size]` for all the texts together."""
        slots = []
        for index in range(self.texts):
            text = inputs[f"text{index}"]
            if self._fixed_shapes and not on_host(text):
                read = _read_in_fixed_shapes(
                    self.reader, text.reshape(len(text) if sequence else 1, -1, text.shape[-1])
                )
            elif sequence:
                read = read_once(self.reader, (trimmed(text) if self._hashed else text).flatten(1, -2))
            else:
                read = self._read_now(text.flatten(0, -2))
            slots.append(read.view(*text.shape[:-1], TEXT_SLOTS, self.size))
        return slots[0] if self.texts == 1 else torch.cat(slots, -2)

    def _read_now(self, text: Tensor) -> Tensor:
        """An instruction stays for a whole episode, so acting need not read it at each step."""
        if torch.is_grad_enabled() or (not on_host(text) and isinstance(self.reader, TextReader)):
            return self.reader(text)
        # Any gradient step, and any other checkpoint, changes the queries.
        if (queries := self.reader.queries.weight.cpu().numpy().tobytes()) != self._known_for:
            self._known, self._known_for = ReadOnce(), queries
        return self._known(self.reader, text)

    def compare(self, slots: Tensor, features: Tensor) -> list[Tensor]:
        """From `slots` `[..., slots, size]`: their dot products with probes of the observation, and themselves."""
        matches = slots @ self.probes(features).unflatten(-1, (self.size, PROBES))
        return [matches.flatten(-2), slots.flatten(-2) / math.sqrt(TEXT_SLOTS)]

    def point(self, slots: Tensor, state: Tensor) -> Tensor:
        """`[..., size]`: the sum of the slots, weighted by `state`."""
        return (self.pointer(state).unsqueeze(-1) * slots).sum(-2)

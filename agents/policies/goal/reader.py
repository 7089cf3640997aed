"""A small Transformer that reads an instruction's frozen word vectors, and says what is wanted of each thing."""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.agents.policies.goal.corpus import AMOUNTS, GROUP, OBJECT_FLAGS, PLACE_FLAGS, RELATIONS
from rollhouse.agents.policies.goal.spelling import corrected
from rollhouse.agents.policies.tied.reader import NAMED_PLACES, embed_names
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.rearrange.world import CATEGORIES, RECEPTACLES
from rollhouse.llm_bridges.encoders import PretrainedTextEncoder
from rollhouse.nn.layers import linear

SPELLING = 64  # hashed pairs of letters, which a typo mostly keeps
HEADS, REACH = 4, 24  # words further apart share one position bias
_NAMES = (len(CATEGORIES), len(NAMED_PLACES))
_ROLES = (len(OBJECT_FLAGS) - 1, len(PLACE_FLAGS), 1 + len(AMOUNTS), len(RECEPTACLES))
_PRIOR = -6.0  # few words ask for anything


class Reading(NamedTuple):
    """Logits, for B instructions under one outcome of their condition."""

    size: Tensor  # [B, GROUP + 1]: how many categories are wanted
    objects: Tensor  # [B, categories, OBJECT_FLAGS]
    amount: Tensor  # [B, categories, AMOUNTS]
    ends: Tensor  # [B, categories, receptacles]: the destination, as far as the words name it
    end_relation: Tensor  # [B, categories, RELATIONS]
    sources: Tensor  # [B, categories, receptacles]
    source_relation: Tensor  # [B, categories, RELATIONS]
    places: Tensor  # [B, places, PLACE_FLAGS]

    @staticmethod
    def blank(rows: int, device: torch.device) -> Tensors:
        """Zeros, in the shapes of `GoalReader.both_outcomes`."""
        widths = len(OBJECT_FLAGS), len(AMOUNTS), *(len(RECEPTACLES), len(RELATIONS)) * 2
        shapes = [(GROUP + 1,), *((len(CATEGORIES), width) for width in widths), (len(NAMED_PLACES), len(PLACE_FLAGS))]
        return {
            name: torch.zeros(rows, 2, *shape, device=device)
            for name, shape in zip(Reading._fields, shapes, strict=True)
        }


class _Attention(nn.Module):
    """The weights `[B, heads, W, W]` of attention with a learned bias for each offset."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.queries, self.keys = (linear(size, heads * (size // HEADS), 0.7) for _ in range(2))
        # Heads begin by looking back or ahead, near or far.
        offsets, head = torch.arange(-REACH, REACH + 1), torch.arange(heads).unsqueeze(1)
        self.bias = nn.Parameter((-offsets.abs() * 0.5 / 5 ** (head // 2) - 2 * (offsets * (-1) ** head > 0)) / 4)

    def forward(self, words: Tensor, padding: Tensor) -> Tensor:
        queries, keys = (part(words).unflatten(-1, (len(self.bias), -1)).transpose(1, 2) for part in self.children())
        position = torch.arange(words.shape[1], device=words.device)
        bias = 4 * self.bias[:, (position - position.unsqueeze(1)).clamp(-REACH, REACH) + REACH]
        return (queries @ keys.mT / math.sqrt(keys.shape[-1]) + bias + padding[:, None, None]).softmax(-1)


class _Block(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in range(2))
        self.attention, self.values, self.merge = (
            _Attention(size, HEADS),
            linear(size, size, 1.0),
            linear(size, size, 0.5),
        )
        self.gate, self.up, self.down = (
            linear(size, 3 * size // 2),
            linear(size, 3 * size // 2, 1.0),
            linear(3 * size // 2, size, 0.5),
        )

    def forward(self, words: Tensor, padding: Tensor) -> Tensor:
        normed = self.norms[0](words)
        values = self.values(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        words = words + self.merge((self.attention(normed, padding) @ values).transpose(1, 2).flatten(2))
        normed = self.norms[1](words)
        return words + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class GoalReader(nn.Module):
    """Each word says which thing it names, in what role, and which words give its places.

    Roles and names are separate outputs, so a phrasing that is learned for one object holds for all.
    """

    def __init__(self, language: PretrainedTextEncoder, size: int, layers: int) -> None:
        super().__init__()
        self.language, width = language, language.output_size + SPELLING
        names = torch.cat([embed_names(language, CATEGORIES), embed_names(language, NAMED_PLACES)])
        self.dictionary = language.tokenizer.get_vocab()
        self.names_embedded = nn.Buffer(names, persistent=False)
        self.embedding, self.lexicon = linear(width, size, 12.0), nn.Linear(width, len(names))
        with torch.no_grad():  # so that a word that training lacks suggests the names that it is close to
            self.lexicon.weight.copy_(functional.pad(names, (0, SPELLING)))
            self.lexicon.bias.zero_()
        self.start, self.previous = nn.Parameter(torch.randn(size) * 0.5), linear(size, size, 0.5)
        self.blocks, self.last_block = nn.ModuleList(_Block(size) for _ in range(layers - 1)), _Block(size)
        self.outcomes = nn.Parameter(torch.randn(2, 2, size) * 0.5)  # a scale and a shift for each
        self.polarity = nn.Sequential(nn.LayerNorm(size), linear(size, 2, 1.0))
        self.norm, self.pointers = nn.LayerNorm(size), _Attention(size, 3)
        self.names, self.roles = linear(size, len(names), 0.3), linear(size, sum(_ROLES), 0.3)
        self.relations, self.size = linear(size, 2 * len(RELATIONS), 0.1), linear(size, GROUP + 1, 0.1)

    def word_vectors(self, words: Sequence[str]) -> Tensor:
        """`[words, width]`, on the CPU. The language model reads each word alone and once, with typos corrected."""
        words, spelling = [corrected(word, self.dictionary) for word in words], torch.zeros(len(words), SPELLING)
        for row, word in zip(spelling.numpy(), words, strict=True):
            for pair in zip(f"^{word}", f"{word}$", strict=True):
                row[zlib.crc32("".join(sorted(pair)).encode()) % SPELLING] += 1
        return torch.cat([self.language.embed(words), 0.5 * functional.normalize(spelling, dim=-1)], -1)

    def forward(self, vectors: Tensor, present: Tensor, is_true: Tensor) -> tuple[Reading, Tensor]:
        """From `word_vectors` `[B, W, width]`, their mask, and whether the condition stated first is true, as 0 or 1.

        Also gives the logit `[B]` that this condition is negative. Learning the two as one is a parity problem.
        """
        words, suggested, padding = self._encode(vectors, present)
        return self._decode(words, suggested, padding, is_true), self._negative(words, padding)

    def both_outcomes(self, vectors: Tensor, present: Tensor) -> Tensors:
        """A `Reading` as `[B, 2, ...]` fields: if the door asked about is closed or the object missing, and if not."""
        words, suggested, padding = self._encode(vectors, present)
        negative = self._negative(words, padding) > 0
        readings = [self._decode(words, suggested, padding, is_true.long()) for is_true in (negative, ~negative)]
        return {name: torch.stack(both, 1) for name, *both in zip(Reading._fields, *readings, strict=True)}

    def _negative(self, words: Tensor, padding: Tensor) -> Tensor:
        heed, vote = self.polarity(words).unbind(-1)
        return ((heed + padding).softmax(1) * vote).sum(1)

    def _encode(self, vectors: Tensor, present: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """After a start token: the words' states, the names that they suggest alone, and the attention mask."""
        padding = functional.pad(-1e4 * ~present, (1, 0))
        words = torch.cat([self.start.expand(len(vectors), 1, -1), self.embedding(vectors)], 1)
        words = words + self.previous(functional.pad(words[:, :-1], (0, 0, 1, 0)))
        for block in self.blocks:
            words = block(words, padding)
        return words, functional.pad(8 * self.lexicon(vectors), (0, 0, 1, 0)), padding

    def _decode(self, words: Tensor, suggested: Tensor, padding: Tensor, is_true: Tensor) -> Reading:
        scale, shift = self.outcomes[is_true].unsqueeze(2).unbind(1)
        words = self.norm(self.last_block(words * (1 + scale) + shift, padding))
        to_end, to_source, to_description = self.pointers(words, padding).unbind(1)
        object_names, place_names = (2 * self.names(words) + suggested / 2 + to_description @ suggested).split(
            _NAMES, -1
        )
        object_roles, place_roles, details, unnamed_end = (2 * self.roles(words)).split(_ROLES, -1)
        absent = padding[..., None, None] + _PRIOR
        objects = object_names.unsqueeze(-1) + object_roles.unsqueeze(2) + absent
        places = place_names.unsqueeze(-1) + place_roles.unsqueeze(2) + absent

        receptacles = place_names[..., : len(RECEPTACLES)]
        end_relations, source_relations = (4 * self.relations(words)).chunk(2, -1)
        of_words = [details, to_end @ receptacles + unnamed_end, to_end @ end_relations]
        of_words += [to_source @ receptacles - 4, to_source @ source_relations]
        of_objects = objects[..., 0].softmax(1).mT @ torch.cat(of_words, -1)
        optional, *fields = of_objects.split([1, len(AMOUNTS), *(len(RECEPTACLES), len(RELATIONS)) * 2], -1)
        flags = torch.cat([objects.logsumexp(1), optional], -1)
        return Reading._make([2 * self.size(words[:, 0]), flags, *fields, places.logsumexp(1)])

"""A small Transformer over an instruction's evidence, which runs once an episode."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.agents.llarp.named.language import Evidence
from rollhouse.agents.llarp.named.names import ActionNames
from rollhouse.engine.tensors import Floats
from rollhouse.nn.layers import MLP, linear

WIDTH, HEADS, BLOCKS = 48, 4, 2
REACH = 8  # words further apart share a position bias


class _Block(nn.Module):
    """Attention in both directions, with a learned bias by offset, and an MLP."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.project, self.mix = linear(WIDTH, 3 * WIDTH, 1.0), linear(WIDTH, WIDTH, 1.0)
        self.mlp = MLP(WIDTH, [2 * WIDTH], "relu").with_output(WIDTH, 0.5)
        # The heads start by looking two words back, one back, one ahead, and everywhere.
        centres, slopes = torch.tensor([[-2, -1, 1, 0], [1.5, 1.0, 1.0, 0.0]]).unsqueeze(-1)
        self.offset_bias = nn.Parameter(-slopes * (torch.arange(-REACH, REACH + 1) - centres).abs())

    def forward(self, words: Tensor, offsets: Tensor, padding: Tensor) -> Tensor:
        query, key, value = (
            self.project(self.attention_norm(words)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        scores = query @ key.mT / query.shape[-1] ** 0.5 + self.offset_bias[:, offsets] + padding[:, None, None]
        words = words + self.mix((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return words + self.mlp(self.mlp_norm(words))


class Reader(nn.Module):
    """Gives a row for each argument. A name's own state is masked, so what is learned of one holds for the others."""

    kinds: Tensor

    def __init__(self, names: ActionNames, width: int, scores: int, size: int) -> None:
        super().__init__()
        self.register_buffer("kinds", torch.eye(names.verbs)[names.kinds], persistent=False)
        self.from_state = nn.Parameter(torch.randn(width, WIDTH) / 2)  # too wide for SOAP to rotate
        self.from_kind = nn.Parameter(torch.randn(names.verbs, WIDTH))
        self.start = nn.Parameter(torch.randn(WIDTH))
        self.blocks, self.norm = nn.ModuleList(_Block() for _ in range(BLOCKS)), nn.LayerNorm(WIDTH)
        self.to_row = MLP(WIDTH + 1 + 5 * scores + names.verbs, [WIDTH], "relu").with_output(size, 1.0)
        self.to_summary = linear(WIDTH, size, 0.5)

    def forward(self, evidence: Sequence[Evidence]) -> Tensor:
        """`[texts, 1 + arguments, size]`: a summary of the instruction, and then the rows."""
        states, mentions, logits, present = (torch.from_numpy(part).to(self.start.device) for part in _padded(evidence))
        named = mentions @ self.kinds
        words = (1 - named.sum(-1, keepdim=True)) * (states @ self.from_state) / len(self.from_state) ** 0.5
        words = torch.cat([self.start.expand(len(words), 1, -1), words + named @ self.from_kind], 1)
        positions = torch.arange(words.shape[1], device=words.device)
        offsets = (positions - positions.unsqueeze(1)).clamp(-REACH, REACH) + REACH
        padding = functional.pad(present, (1, 0), value=1).log()
        for block in self.blocks:
            words = block(words, offsets, padding)
        words = self.norm(words)

        context = mentions.mT @ words[:, 1:] / mentions.sum(1).clamp(min=1).unsqueeze(-1)
        parts = [context, 3 * mentions.amax(1).unsqueeze(-1), *self._standing(logits)]
        rows = self.to_row(torch.cat([*parts, self.kinds.expand(len(words), -1, -1)], -1))
        return torch.cat([self.to_summary(words[:, :1]), rows], 1)

    def _standing(self, logits: Tensor) -> list[Tensor]:
        """How each argument's scores stand among those of its kind, by rank and by distance, and among all."""
        if not logits.numel():
            return [logits] * 5
        alike = (self.kinds @ self.kinds.T - torch.eye(len(self.kinds), device=logits.device)).log()
        ahead = logits.mT.unsqueeze(2) - logits.mT.unsqueeze(3) + alike
        gap, rank = ahead.amax(3).mT, (ahead > 0).sum(3).mT
        behind, overall = gap.clamp(min=0), logits - logits.amax(1, keepdim=True)
        shares = (-behind).exp(), (-behind / 4).exp(), (-gap / 2).sigmoid(), 1 / (1 + rank), (overall / 3).exp()
        return [3 * share for share in shares]


def _padded(evidence: Sequence[Evidence]) -> list[Floats]:
    """The stacked states, mentions and logits, and which words are real."""
    shape = len(evidence), max(1, *(len(own.states) for own in evidence))
    states, mentions = (np.zeros((*shape, part.shape[1]), np.float32) for part in evidence[0][:2])
    present = np.zeros(shape, np.float32)
    for row, own in enumerate(evidence):
        length = len(own.states)
        states[row, :length], mentions[row, :length], present[row, :length] = own.states, own.mentions, 1
    return [states, mentions, np.stack([own.logits for own in evidence], dtype=np.float32), present]

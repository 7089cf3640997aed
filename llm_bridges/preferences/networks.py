"""Networks from a caption's bytes to one number. Both keep fixed shapes, so a rollout can capture them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.llm_bridges.captions import CAPTION_BYTES
from rollhouse.nn.layers import MLP, linear


class CaptionNetwork(nn.Module):
    """A network from `prepare`'s output to `[B]` rewards."""

    def prepare(self, captions: Tensor) -> Tensor:
        """Fixed preprocessing, which fitting does once: from `[B, bytes]` to the input of `forward`."""
        raise NotImplementedError


class NgramNetwork(CaptionNetwork):
    """A bag of hashed byte n-grams. Embeddings start at zero, so an unseen n-gram adds nothing."""

    LENGTHS, BUCKETS, WIDTH = (4, 7), 2**14, 16

    def __init__(self) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.zeros(self.BUCKETS, self.WIDTH))
        self.head = nn.Sequential(MLP(self.WIDTH, [32], "silu"), linear(32, 1, 1.0))

    def prepare(self, captions: Tensor) -> Tensor:
        """The bucket of each n-gram that starts at each byte; 0 in the padding."""
        longest, width = max(self.LENGTHS), captions.shape[1]
        padded, run, buckets = functional.pad(captions.long(), (0, longest)), torch.zeros_like(captions).long(), []
        for length in range(1, longest + 1):
            run = run * 256 + padded[:, length - 1 : length - 1 + width]
            if length in self.LENGTHS:
                buckets.append((random.fold(run, length) % (self.BUCKETS - 1) + 1) * (captions > 0))
        return torch.stack(buckets, -1).flatten(1)

    def forward(self, buckets: Tensor) -> Tensor:
        total = functional.embedding_bag(buckets, self.vectors, mode="sum", padding_idx=0)
        return self.head(total * ((buckets > 0).sum(-1, keepdim=True) + 1).rsqrt()).squeeze(-1)


class ConvNetwork(CaptionNetwork):
    """The character-level CNN of the Motif paper."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, 32, padding_idx=0)
        self.layers = nn.Sequential()
        for index, width in enumerate((7, 7, 3, 3, 3, 3)):
            self.layers.extend([nn.Conv1d(64 if index else 32, 64, width), nn.ReLU()])
            if index in (0, 1, 5):
                self.layers.append(nn.MaxPool1d(3))
        self.layers.extend([nn.Flatten(), MLP(320, [128, 256, 512], "relu"), linear(512, 1, 1.0)])

    def prepare(self, captions: Tensor) -> Tensor:
        return functional.pad(captions, (0, CAPTION_BYTES - captions.shape[1])).long()

    def forward(self, captions: Tensor) -> Tensor:
        return self.layers(self.embedding(captions).transpose(1, 2)).squeeze(-1)


NETWORKS: dict[str, type[CaptionNetwork]] = {"ngrams": NgramNetwork, "conv": ConvNetwork}

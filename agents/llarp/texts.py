"""What LLaRP's two policies share: how they take a step's texts."""

import torch
from torch import Tensor

from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.engine import random
from rollhouse.engine.tensors import Tensors


class TextPolicy(ActorCritic):
    """Its steps have fixed shapes, and a new text is read between their graphs. Its updates run eagerly."""

    recurrent = reads_on_host = True
    learns_in_fixed_shapes = False

    def texts_of(self, inputs: Tensors, shape: torch.Size) -> list[Tensor]:
        """Each text's padded UTF-8, `[*shape, bytes]`. An env without text gets an empty one."""
        texts = [inputs[f"text{index}"] for index in range(len(self.encoder.text_keys))]
        return texts or [next(iter(inputs.values())).new_zeros(*shape, 1, dtype=torch.uint8)]


def digest(texts: list[Tensor]) -> Tensor:
    """One number per row that changes when its texts do. That of empty texts is 0."""
    joined = torch.cat(texts, -1)
    return (joined * random.bits(joined.new_zeros((), dtype=torch.int64), joined.shape[-1])).sum(-1)

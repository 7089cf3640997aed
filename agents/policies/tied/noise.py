"""Ways of misreading an instruction, for training.

Training instructions name exactly what they mean, and nothing else. A policy that has only met those trusts its first
reading and has no second. Under this noise it learns to weigh a doubtful match, and to try the next likeliest when
the episode goes on. Each episode has a seed, and the seed 0 means no noise.
"""

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.envs.rearrange.world import CATEGORIES, PLACES, SURFACES

# The share of episodes that each kind of noise affects, and the share of words that are dropped.
BLURRED, MISTAKEN, STRAYED, DROPPED = 0.3, 0.15, 0.3, 0.15
BLUR, CLARITY = 0.16, (0.15, 0.6)  # these leave a named object about as clear as a described one

_STRAY_NAMES = [f"the {name}".replace("_", " ") for name in (*CATEGORIES, *(*SURFACES, "fridge", "fridge") * 5)]


def _draws(seeds: Tensor, stream: int, share: float, count: int) -> tuple[Tensor, Tensor]:
    """Which episodes are affected, and `count` uniform numbers for each."""
    draws = random.uniform(random.fold(seeds, stream), 1 + count)
    return (seeds != 0) & (draws[:, 0] < share), draws[:, 1:]


def add_stray_names(texts: list[str], seeds: Tensor) -> list[str]:
    """Mention one or two things that don't matter."""
    affected, draws = _draws(seeds, 0, STRAYED, 5)
    texts = list(texts)
    for row in affected.nonzero()[:, 0].tolist():
        words, (twice, *picks) = texts[row].split(), draws[row].tolist()
        for name, position in (picks[:2], picks[2:])[: 1 + (twice < 0.5)]:
            words.insert(int(position * (len(words) + 1)), _STRAY_NAMES[int(name * len(_STRAY_NAMES))])
        texts[row] = " ".join(words)
    return texts


def blur_objects(match: Tensor, names: Tensor, seeds: Tensor) -> Tensor:
    """Weaken the `[B, tokens, objects]` cosines, and push them along a random direction among the `names`."""
    affected, draws = _draws(seeds, 1, BLURRED, 1)
    direction = random.normal(random.fold(seeds, 2), len(names)) @ names @ names.T
    direction = (direction / direction.std(-1, keepdim=True)).unsqueeze(1)
    clarity = CLARITY[0] + (CLARITY[1] - CLARITY[0]) * draws.unsqueeze(-1)
    blurred = clarity * match + BLUR * match.amax(-1, keepdim=True) * direction
    return torch.where(affected.view(-1, 1, 1), blurred, match)


def mistake_a_place(match: Tensor, seeds: Tensor) -> Tensor:
    """Exchange, in the `[B, tokens, places]` cosines, a surface that is mentioned with another."""
    affected, draws = _draws(seeds, 3, MISTAKEN, 1 + len(SURFACES))
    first = PLACES.index(SURFACES[0])
    clearest = match[..., first : first + len(SURFACES)].amax(1).clamp(max=0.4)
    one = (clearest + 0.05 * draws[:, 1:]).argmax(1, keepdim=True)
    other = (one + 1 + (draws[:, :1] * (len(SURFACES) - 1)).long()) % len(SURFACES)
    order = torch.arange(match.shape[-1], device=match.device).expand(len(match), -1)
    order = order.scatter(1, one + first, other + first).scatter(1, other + first, one + first)
    return torch.where(affected.view(-1, 1, 1), match.gather(2, order.unsqueeze(1).expand_as(match)), match)


def kept_words(count: int, seeds: Tensor) -> Tensor:
    """`[B, count, 1]`: false for the words that are dropped."""
    affected, draws = _draws(seeds, 4, 1.0, count)
    return ~(affected.unsqueeze(1) & (draws < DROPPED)).unsqueeze(-1)

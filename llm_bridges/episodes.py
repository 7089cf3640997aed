"""One vector for each episode of a dataset, from frozen encoders."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from rollhouse.data.dataset import Dataset
from rollhouse.engine.spaces import ROOT, is_image, leaves
from rollhouse.engine.text import decode_text
from rollhouse.errors import unknown_name
from rollhouse.llm_bridges.encoders import PICTURE_MODEL, SENTENCE_MODEL, embed_pictures, sentence_encoder

ACTIONS = "actions"


def embed_episodes(
    dataset: Dataset,
    keys: Sequence[str] = (),
    text_model: str = SENTENCE_MODEL,
    image_model: str = PICTURE_MODEL,
    visible: bool = False,
) -> tuple[Tensor, Tensor]:
    """Unit vectors `[episodes, size]` in which all `keys` have equal weight, and whether each episode failed.

    A text is the episode's first, an RGB image its last, and other observations and the "actions" are their means and
    stds. By default the keys are the texts and images, or all where there are none.
    """
    observed = leaves(dataset.observation_space)
    parts = {"observation" if key == ROOT else key: (key, leaf) for key, leaf in observed.items()}
    texts = [name for name, (_, leaf) in parts.items() if isinstance(leaf, spaces.Text)]
    images = [name for name, (_, leaf) in parts.items() if is_image(leaf) and (leaf.shape or ())[-1:] == (3,)]
    for name in set(keys) - {*parts, ACTIONS}:
        raise unknown_name("key", name, [*parts, ACTIONS])
    gathered: dict[str, list[np.ndarray]] = {name: [] for name in keys or [*texts, *images] or [*parts, ACTIONS]}
    failed = []
    for episode in dataset.episodes():
        failed.append(episode.success is False or not len(episode.actions))
        for name, rows in gathered.items():
            key, leaf = parts.get(name, (None, dataset.action_space))
            steps = episode.actions if key is None else episode.obs[key]
            if name in texts or name in images:
                rows.append(steps[0 if name in texts else -1].copy())
                continue
            steps = steps if len(steps) else np.full((1, *steps.shape[1:]), getattr(leaf, "start", 0))
            if isinstance(leaf, spaces.Discrete):
                steps = steps[:, None] == leaf.start + np.arange(leaf.n)
            rows.append(np.concatenate([steps.mean(0).ravel(), steps.std(0).ravel()]))
    vectors = []
    for name, rows in gathered.items():
        if name in texts:
            vectors.append(sentence_encoder(text_model).embed([decode_text(row) for row in rows], visible))
        elif name in images:
            vectors.append(embed_pictures(torch.from_numpy(np.stack(rows)), image_model, visible))
        else:
            numbers = torch.from_numpy(np.stack(rows)).float()
            vectors.append(functional.normalize((numbers - numbers.mean(0)) / (numbers.std(0, False) + 1e-6), dim=1))
    return functional.normalize(torch.cat(vectors, 1), dim=1), torch.tensor(failed)

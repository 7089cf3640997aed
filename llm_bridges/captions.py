"""Captions: one line of text about what a step led to. This encodes them, and finds them in a `Step`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rollhouse.engine.spaces import as_dict, leaves
from rollhouse.engine.text import encode_text, plain_text
from rollhouse.errors import InputError, unknown_name

if TYPE_CHECKING:  # simulators' workers import this module, and stay free of torch
    from torch import Tensor

    from rollhouse.engine.env import BatchedEnv, Step

CAPTION = "caption"  # the key in `Step.extras`, and in a Gymnasium env's info
CAPTION_BYTES = 256  # what is read of one
_OBSERVED = (CAPTION, "message")  # observation keys that stand in for it; the second is NetHack's


def encode_captions(captions: Sequence[str]) -> NDArray[np.uint8]:
    """`[len(captions), CAPTION_BYTES]`. A longer caption is cut between two characters."""
    cut = [plain_text(caption).encode()[:CAPTION_BYTES].decode(errors="ignore") for caption in captions]
    return encode_text(cut, CAPTION_BYTES)


def caption_reader(env: BatchedEnv, key: str = "") -> Callable[[Step], Tensor]:
    """A function from a step to `[N, bytes]` captions: `extras[key]`, or else that part of the next observation."""
    texts = [
        name
        for name, leaf in leaves(env.observation_space).items()
        if isinstance(leaf, spaces.Text) or (leaf.dtype == np.uint8 and len(leaf.shape or ()) == 1)
    ]
    observed = next((name for name in ([key] if key else _OBSERVED) if name in texts), None)

    def read(step: Step) -> Tensor:
        captions = step.extras.get(key or CAPTION)
        if captions is None and observed is not None:
            captions = as_dict(step.next_obs)[observed]
        if captions is None and key:
            raise unknown_name("caption key", key, [*texts, *step.extras])
        if captions is None:
            raise InputError(
                f'the env has no captions. Give it text in info["{CAPTION}"] or extras["{CAPTION}"], or name an '
                "observation by caption_key; LangRearrange takes captions=true, and NetHack needs its message"
            )
        if captions.dim() != 2 or captions.dtype.is_signed:
            raise InputError(f"captions must be uint8 rows of UTF-8, one for each env, not {tuple(captions.shape)}")
        return captions[:, :CAPTION_BYTES]

    return read

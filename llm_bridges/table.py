"""A cache of a frozen model's outputs for each text."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MAX_BYTES = 1 << 30

# Gives one row per token, text after text, and the number of tokens in each text.
Reader = Callable[[list[str]], tuple[Tensor, list[int]]]


def decode_rows(*parts: Tensor) -> list[str]:
    """The text of each row of padded UTF-8. Several parts are joined as lines."""
    columns = [part.cpu().contiguous().numpy().view(f"S{part.shape[-1]}")[:, 0].tolist() for part in parts]
    return [b"\n".join(row).decode(errors="replace") for row in zip(*columns, strict=True)]


class TextTable:
    """Caches the rows that `read` gives for each text's tokens.

    Rounding can depend on a text's batch, so training clears it before each rollout, to keep resuming exact.
    """

    def __init__(self, read: Reader) -> None:
        self._read = read
        self._spans: dict[str, tuple[int, int]] = {}
        self._store, self._used = torch.empty(0), 0

    def clear(self) -> None:
        self._spans, self._used = {}, 0

    @torch.no_grad()
    def lookup(self, texts: Sequence[str]) -> tuple[Tensor, Tensor, Tensor]:
        """The store, each token's index in it, and the padding mask; both `[len(texts), longest]`."""
        if self._store[: self._used].nbytes > MAX_BYTES:
            self.clear()
        if missing := [text for text in dict.fromkeys(texts) if text not in self._spans]:
            self._add(missing, *self._read(missing))
        return (self._store, *padded_rows([self._spans[text] for text in texts], self._store.device))

    def _add(self, texts: list[str], values: Tensor, lengths: list[int]) -> None:
        end = self._used + len(values)
        if end > len(self._store) or self._store.device != values.device:
            grown = values.new_empty(2 * end, *values.shape[1:])
            if self._used:
                grown[: self._used] = self._store[: self._used]
            self._store = grown
        self._store[self._used : end] = values
        for text, length in zip(texts, lengths, strict=True):
            self._spans[text] = (self._used, length)
            self._used += length


def padded_rows(spans: Sequence[tuple[int, int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """For (start, length) pairs: `[spans, longest]` indices, and a mask. Padding repeats the start."""
    starts, lengths = torch.tensor(spans, device=device).unsqueeze(2).unbind(1)
    offsets = torch.arange(max(length for _, length in spans), device=device)
    present = offsets < lengths
    return starts + offsets * present, present

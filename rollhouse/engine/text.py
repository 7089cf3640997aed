"""Text as zero-padded UTF-8 bytes, and the Gymnasium space that describes it."""

import multiprocessing
import string
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory, write_to_shared_memory
from numpy.typing import NDArray

from rollhouse.errors import InputError

_PRINTABLE_ASCII = string.ascii_letters + string.digits + string.punctuation + " "
# What word processors put for a keyboard's punctuation, and Unicode doesn't count as a mere variant of it.
_TYPOGRAPHY = {
    "'": "\u2018\u2019\u201a\u201b\u2032\u02bc\u00b4",
    '"': "\u201c\u201d\u201e\u201f\u2033\u00ab\u00bb",
    "-": "\u2010\u2011\u2012\u2013\u2014\u2015\u2212",
    ".": "\u3002",
    ",": "\u3001",
}


class Utf8Text(spaces.Text):
    """Any string of at most `max_length` UTF-8 bytes.

    Gymnasium samples and flattens through a character set: printable ASCII, plus `extra_characters`.
    """

    def __init__(self, max_length: int, extra_characters: Iterable[str] = "") -> None:
        super().__init__(max_length, min_length=0, charset="".join(sorted({*_PRINTABLE_ASCII, *extra_characters})))

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) and len(x.encode(errors="replace")) <= self.max_length

    def sample(self, *args: Any, **kwargs: Any) -> str:
        return super().sample(*args, **kwargs).encode()[: self.max_length].decode(errors="ignore")

    def __repr__(self) -> str:
        return f"Utf8Text({self.max_length})"


def text_capacity(space: spaces.Text) -> int:
    """The bytes that the longest string of `space` can take."""
    if isinstance(space, Utf8Text):
        return space.max_length
    return space.max_length * max(len(character.encode()) for character in space.character_set)


def plain_text(text: str) -> str:
    """`text` as a keyboard would give it: plain spaces, quotes, dashes and letters, and nothing invisible.

    Accents are composed, and other scripts stay as they are. It never takes more bytes than before.
    """
    if text.isascii():
        return text
    plain = "".join(map(_plain_character, text))
    return min(unicodedata.normalize("NFC", plain), plain, key=lambda form: len(form.encode()))


@cache
def _plain_character(character: str) -> str:
    if character.isascii():
        return character
    if character.isspace():
        return " "
    if (category := unicodedata.category(character)) == "Cf" or "\ufe00" <= character <= "\ufe0f":
        return ""
    if category == "Cs":  # half of a pair, which UTF-8 can't hold
        return "?"
    for plain, typeset in _TYPOGRAPHY.items():
        if character in typeset:
            return plain
    simple = unicodedata.normalize("NFKC", character)
    changes_meaning = unicodedata.decomposition(character).startswith(("<super>", "<sub>"))
    return simple if simple.isascii() and len(simple) <= len(character.encode()) and not changes_meaning else character


def encode_text(texts: Sequence[str], capacity: int) -> NDArray[np.uint8]:
    """The `plain_text` of each, as `[len(texts), capacity]` bytes. A longer text is an error, never cut."""
    encoded = [plain_text(text).encode() for text in texts]
    longest = max(encoded, key=len, default=b"")
    if len(longest) > capacity:
        start = longest[:40].decode(errors="ignore")
        raise InputError(f"the text {start!r}... takes {len(longest)} bytes, and the limit is {capacity}")
    return np.array(encoded, dtype=f"S{capacity}").view(np.uint8).reshape(len(encoded), capacity)


def decode_text(row: NDArray[np.uint8]) -> str:
    """The string in one row of zero-padded UTF-8 bytes."""
    return row.tobytes().rstrip(b"\0").decode(errors="replace")


class _SharedTexts(Sequence[str]):
    """The texts in an `AsyncVectorEnv`'s shared memory, decoded as they are read.

    That env reads its memory once, as it is built, and hands out deep copies of what it read.
    """

    def __init__(self, rows: NDArray[np.uint8]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return (
            tuple(map(decode_text, self._rows[index])) if isinstance(index, slice) else decode_text(self._rows[index])
        )

    def __deepcopy__(self, memo: Any) -> tuple[str, ...]:
        return tuple(self)

    def __eq__(self, other: object) -> bool:
        return tuple(self) == other

    def __repr__(self) -> str:
        return repr(tuple(self))


def _shared_rows(space: Utf8Text, shared_memory: Any) -> NDArray[np.uint8]:
    return np.frombuffer(shared_memory.get_obj(), np.uint8).reshape(-1, space.max_length)


@create_shared_memory.register(Utf8Text)
def _create_shared(space: Utf8Text, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return ctx.Array("B", n * space.max_length)


@read_from_shared_memory.register(Utf8Text)
def _read_shared(space: Utf8Text, shared_memory: Any, n: int = 1) -> Any:
    return _SharedTexts(_shared_rows(space, shared_memory))


@write_to_shared_memory.register(Utf8Text)
def _write_shared(space: Utf8Text, index: int, value: str, shared_memory: Any) -> None:
    _shared_rows(space, shared_memory)[index] = encode_text([value], space.max_length)[0]

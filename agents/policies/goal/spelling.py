"""Splitting text into words, and correcting typos."""

import re
from collections import Counter
from collections.abc import Container, Iterator
from functools import cache

from rollhouse.agents.policies.goal.writer import GRAMMAR_FILES
from rollhouse.envs.rearrange.tasks.open_set.words import plural
from rollhouse.envs.rearrange.world import CATEGORIES, PLACES

_WORD = re.compile(r"[^\W\d_]+|\d+|[^\w\s]")
_SHORTEST = 4  # a shorter word is one slip away from too many


def split_words(text: str) -> list[str]:
    """Lower-case words, numbers and marks."""
    return _WORD.findall(text.lower().replace("’", "'").replace("n't", " not"))


def corrected(word: str, dictionary: Container[str]) -> str:
    """The grammar's commonest word within one slip of `word`, unless that is in the grammar or the `dictionary`."""
    counts, by_deletion = _index()
    if len(word) < _SHORTEST or word in counts or word in dictionary:
        return word
    if word.endswith("s") and word[:-1] in counts:
        return plural(word[:-1])
    return max(
        (each for key in _deletions(word) for each in by_deletion.get(key, ())), key=counts.__getitem__, default=word
    )


def _deletions(word: str) -> Iterator[str]:
    """Two words that differ by an added, changed or swapped letter have one of these in common."""
    yield word
    yield from (word[:index] + word[index + 1 :] for index in range(len(word)))


@cache
def _index() -> tuple[Counter[str], dict[str, list[str]]]:
    counts = Counter(word for path in GRAMMAR_FILES for word in split_words(path.read_text("utf-8")) if word.isalpha())
    counts.update(dict.fromkeys(split_words(" ".join([*CATEGORIES, *PLACES])), 1000))
    counts.update({plural(word): count // 2 for word, count in counts.items() if len(word) > 2 and word[-1] != "s"})
    by_deletion: dict[str, list[str]] = {}
    for word in counts:
        for key in _deletions(word):
            by_deletion.setdefault(key, []).append(word)
    return counts, by_deletion

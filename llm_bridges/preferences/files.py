"""Collected captions and labelled pairs, each as a JSON Lines file."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from rollhouse.errors import InputError
from rollhouse.records import as_number
from rollhouse.stored import PathLike, read_lines, text_field, write_lines


@dataclass
class CaptionCounts:
    """How often each caption occurred in the collected episodes."""

    counts: Counter[str]
    about: dict[str, Any] = field(default_factory=dict)  # where they came from

    def save(self, path: PathLike) -> None:
        rows = ({"caption": caption, "count": count} for caption, count in self.counts.most_common())
        write_lines(path, "captions", self.about, rows)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        about, rows = read_lines(path, "captions")
        counts: Counter[str] = Counter()
        for place, row in rows:
            count = as_number(row.get("count", 1))
            if type(count) not in (int, float) or not 1 <= count < 2**63 or count % 1:
                raise InputError(f"{place}: count must be a whole number from 1, not {count!r}")
            counts[text_field(row, "caption", place)] += int(count)
        return cls(counts, about)


class Preference(NamedTuple):
    """A labelled pair of captions."""

    first: str
    second: str
    label: float  # 1 if the first is better, 0 if the second is, and 0.5 for a tie


@dataclass
class Preferences:
    """A preference dataset."""

    pairs: list[Preference]
    about: dict[str, Any] = field(default_factory=dict)  # the goal, and who judged

    def save(self, path: PathLike) -> None:
        write_lines(path, "preferences", self.about, (pair._asdict() for pair in self.pairs))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        about, rows = read_lines(path, "preferences")
        pairs = []
        for place, row in rows:
            first, second = text_field(row, "first", place), text_field(row, "second", place)
            label = as_number(row.get("label"))
            if not isinstance(label, int | float) or not 0 <= label <= 1:
                raise InputError(f"{place}: label must be 1 (first), 0 (second) or 0.5 (a tie), not {label!r}")
            pairs.append(Preference(first, second, float(label)))
        return cls(pairs, about)

"""Which spans of a batch of sentences are built, and from which parts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Chart:
    """Cells are numbered by level. Level 0 holds the words in order, and a cell's parts lie on lower levels."""

    spans: NDArray[np.int64]  # [cells, 2]: the first word, and one past the last
    levels: list[tuple[int, int]]  # the first cell of each, and one past the last
    splits: list[NDArray[np.int64]]  # for each level, [ways, 3]: a cell, its left part and its right part
    roots: NDArray[np.int64]  # [sentences]


def build_chart(gaps: Sequence[Sequence[float]], most_splits: int) -> Chart:
    """`gaps` scores the n - 1 places between each sentence's words.

    Merging from the lowest gap up, and building only spans of up to `most_splits` + 1 units, leaves each span the
    splits at its highest gaps. So the chart is found from the root down, and holds no span that the root lacks.
    """
    cells: list[tuple[int, int, int]] = []  # level, start, end
    ways: list[tuple[int, int, int]] = []

    def add_sentence(scores: Sequence[float]) -> int:
        known = {(word, word + 1): len(cells) + word for word in range(len(scores) + 1)}
        cells.extend((0, *span) for span in known)

        pending = [(0, len(scores) + 1)]  # a stack: a long sentence's tree is deeper than Python can recurse
        while pending:
            start, end = span = pending.pop()
            if span in known:
                continue
            highest = sorted(range(start, end - 1), key=scores.__getitem__)[-most_splits:]
            parts = [part for gap in highest for part in ((start, gap + 1), (gap + 1, end))]
            if missing := [part for part in parts if part not in known]:
                pending += [span, *reversed(missing)]
                continue
            known[span], numbers = len(cells), [known[part] for part in parts]
            ways.extend((len(cells), *pair) for pair in zip(numbers[::2], numbers[1::2], strict=True))
            cells.append((1 + max(cells[number][0] for number in numbers), start, end))
        return known[0, len(scores) + 1]

    roots = [add_sentence(scores) for scores in gaps]
    table = np.array(cells)
    order = table[:, 0].argsort(kind="stable")
    number, table = order.argsort(), table[order]
    splits = number[np.array(ways, np.int64).reshape(-1, 3)]
    ends = np.bincount(table[:, 0]).cumsum().tolist()
    by_level = [splits[table[splits[:, 0], 0] == level] for level in range(len(ends))]
    return Chart(table[:, 1:], list(zip([0, *ends], ends, strict=False)), by_level, number[roots])


def best_trees(chart: Chart, scores: NDArray[np.float32]) -> list[list[tuple[int, int]]]:
    """For each sentence, its nodes as a cell and the word at which that splits: the words, and then from the root down.

    `scores` has an entry for each of the chart's splits, level after level.
    """
    best = {cell: parts for cell, *parts in np.concatenate(chart.splits)[scores.argsort(kind="stable")].tolist()}
    starts, trees = chart.spans[:, 0].tolist(), []
    for root in chart.roots.tolist():
        cells = [root]
        for cell in cells:
            cells += best.get(cell, ())
        words = [(cell, 0) for cell in sorted(cells) if cell not in best]
        trees.append(words + [(cell, starts[best[cell][1]]) for cell in cells if cell in best])
    return trees

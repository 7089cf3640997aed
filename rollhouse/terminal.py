"""Users' text on its way to a terminal."""

import re
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """`text` with control characters escaped, so that a name or a message can't inject terminal codes."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", str(text))


def table_text(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table in aligned columns, with control characters escaped."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print `table_text`."""
    print(table_text(header, rows))

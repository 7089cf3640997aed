"""What an agent adds to a run's report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ReportSection:
    """What only one kind of agent can show of a run: a table, pictures, or both."""

    title: str
    caption: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    pictures: Sequence[NDArray[np.uint8]] = ()  # RGB

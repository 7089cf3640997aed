"""Line plots that commands write, by matplotlib."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from rollhouse.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")
Numbers = Sequence[float]


@dataclass(frozen=True)
class Panel:
    """One plot: `(x, y)` lines by name."""

    x_label: str
    y_label: str
    lines: Mapping[str, tuple[Numbers, Numbers]]
    title: str = ""
    bands: Mapping[str, tuple[Numbers, Numbers]] = field(default_factory=dict)  # the low and high side of a line
    ticks: Sequence[str] = ()  # names for x = 0, 1, ...


def draw(panels: Sequence[Panel], figure: "Figure") -> None:
    """Draw the panels side by side."""
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        handles = []
        for name, (x, y) in panel.lines.items():
            handles += axes.plot(x, y, marker="o" if len(x) <= 30 else "", markersize=3)
            if name in panel.bands:
                axes.fill_between(x, *panel.bands[name], color=handles[-1].get_color(), alpha=0.2, linewidth=0)
        if panel.ticks:
            axes.set_xticks(range(len(panel.ticks)), panel.ticks)
        axes.set(xlabel=panel.x_label, ylabel=panel.y_label, title=panel.title)
        axes.legend(handles, list(panel.lines), fontsize="small")
        axes.grid(alpha=0.3)


def require_picture_name(path: str | os.PathLike[str]) -> None:
    """Raise `InputError` unless `path` has one of the `SUFFIXES`."""
    if Path(path).suffix.lower() not in SUFFIXES:
        raise InputError(f"a plot's name must end in {', '.join(SUFFIXES)}, and {os.fspath(path)} does not")


def picture(panels: Sequence[Panel], name: str | os.PathLike[str]) -> bytes:
    """The panels as the bytes of a file, in the format of `name`'s suffix."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    require_picture_name(name)
    with rc_context({"text.parse_math": False}), io.BytesIO() as file:  # a $ in a user's text must not start mathtext
        draw(panels, figure := Figure((5 * len(panels), 3.6), layout="constrained"))
        figure.savefig(file, format=Path(name).suffix[1:].lower(), dpi=110)
        return file.getvalue()

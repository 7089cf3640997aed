"""The geometry of line charts. Positions are percentages of the plot, from its top left corner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rollhouse.runs.report.content import Group
from rollhouse.runs.report.curves import Point, curve, is_rate, metric_names
from rollhouse.runs.report.formats import number, percent, round_ticks, score

# These are drawn large, in this order. Any other metric is drawn small, under its logged name.
LEARNING_CURVES = {
    "eval/success": "Success in evaluation",
    "train/success": "Success in training",
    "eval/score": "The game's score in evaluation",
    "train/score": "The game's score in training",
    "eval/return": "Return in evaluation",
    "train/return": "Return in training",
    "eval/cost": "Cost in evaluation",
    "train/cost": "Cost in training",
}


@dataclass(frozen=True)
class Line:
    """One group's curve, as SVG paths."""

    group: int
    path: str
    band: str | None
    dots: list[tuple[float, float]]  # only on a curve of few points
    readings: list[tuple[float, str]]  # the tooltip at each horizontal position


@dataclass(frozen=True)
class Chart:
    """One metric's plot, with a line for each group."""

    metric: str
    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


def charts(groups: Sequence[Group]) -> tuple[list[Chart], list[Chart]]:
    """The learning curves, and the charts of all other metrics."""
    names = metric_names([record for group in groups for record in group.records])
    names = [name for name in names if not name.startswith("eval/raw_")]  # they have a section of their own
    curves = {name: [curve(group.records, name) for group in groups] for name in names}
    curves = {name: by_group for name, by_group in curves.items() if any(by_group)}
    return (
        [chart(name, title, curves[name], 6) for name, title in LEARNING_CURVES.items() if name in curves],
        [chart(name, name, by_group, 4) for name, by_group in curves.items() if name not in LEARNING_CURVES],
    )


def chart(metric: str, title: str, curves: Sequence[list[Point]], ticks: int) -> Chart:
    """Lay out `curves`, with at most `ticks` ticks on an axis."""
    points = [point for points in curves for point in points]
    # The seeds set the scale. With few seeds the confidence band is much wider, and is clipped.
    low, high = min(point.extremes[0] for point in points), max(point.extremes[1] for point in points)
    in_percent = is_rate(metric) and 0 <= low <= high <= 1
    bottom, top = (0.0, 1.0) if in_percent else _with_margin(low, high)
    last_step = max(1.0, *(point.step for point in points))
    x_ticks, y_ticks = round_ticks(0, last_step, ticks - 1), round_ticks(bottom, top, 5 if in_percent else ticks)

    def x(step: float) -> float:
        return round(100 * step / last_step, 2)

    def y(value: float) -> float:
        return round(100 * (top - min(max(value, bottom), top)) / (top - bottom), 2)

    def line(group: int, points: list[Point]) -> Line:
        centre = [(x(point.step), y(point.value)) for point in points]
        banded = [point for point in points if point.seeds > 2]  # the interval of two would fill the plot
        outline = [(x(point.step), y(point.high)) for point in banded]
        outline += [(x(point.step), y(point.low)) for point in reversed(banded)]
        return Line(
            group,
            path=_path(centre),
            band=_path(outline) if banded else None,
            dots=centre if len(points) <= 12 else [],
            readings=[(x(point.step), _reading(point, percent if in_percent else score)) for point in points],
        )

    return Chart(
        metric,
        title,
        x_ticks=[(x(tick), number(tick)) for tick in x_ticks],
        y_ticks=[(y(tick), percent(tick) if in_percent else number(tick, digits=6)) for tick in y_ticks],
        lines=[line(group, points) for group, points in enumerate(curves) if points],
    )


def _with_margin(low: float, high: float) -> tuple[float, float]:
    flat = high - low <= max(1e-4 * abs(high), 1e-30)
    margin = (abs(high) / 10 if abs(high) > 1e-30 else 1.0) if flat else (high - low) / 20
    return low - margin, high + margin


def _path(corners: Sequence[tuple[float, float]]) -> str:
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in corners)


def _reading(point: Point, written: Callable[[float], str]) -> str:
    text = f"{written(point.value)} at {number(point.step)}"
    spread = f"{written(point.low)} to {written(point.high)}, " if point.low < point.high else ""
    return text if point.seeds == 1 else f"{text} ({spread}{point.seeds} seeds)"

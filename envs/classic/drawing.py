"""A canvas for the classic envs' pictures, in world units with y upwards."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

Point = tuple[float, float]

INK, POLE, PIVOT = "#2b303b", "#d08c45", "#6f8fc9"
# Pillow draws without antialiasing, so we draw larger and shrink.
_OVERSAMPLING = 2


class Canvas:
    """`width` by `height` pixels, showing `span` world units across, around `centre`."""

    def __init__(self, width: int, height: int, span: float, centre: Point = (0.0, 0.0)) -> None:
        self._image = Image.new("RGB", (width * _OVERSAMPLING, height * _OVERSAMPLING), "white")
        self._draw = ImageDraw.Draw(self._image)
        self._scale, self._centre = self._image.width / span, centre

    def line(self, start: Point, end: Point, thickness: float, colour: str) -> None:
        self._draw.line([self._pixel(start), self._pixel(end)], colour, max(1, round(thickness * self._scale)))

    def disc(self, centre: Point, radius: float, colour: str) -> None:
        (x, y), reach = self._pixel(centre), radius * self._scale
        self._draw.ellipse((x - reach, y - reach, x + reach, y + reach), colour)

    def rod(self, start: Point, end: Point, thickness: float) -> None:
        """A pole with round ends, hinged at `start`."""
        self.line(start, end, thickness, POLE)
        self.disc(start, thickness / 2, POLE)
        self.disc(end, thickness / 2, POLE)
        self.disc(start, thickness / 3, PIVOT)

    def text(self, centre: Point, words: str, size: int) -> None:
        """On one line, `size` pixels high."""
        at, line, size = self._pixel(centre), " ".join(words.split()), size * _OVERSAMPLING
        self._draw.text(at, line, INK, anchor="mm", font_size=size, stroke_width=3, stroke_fill="white")

    def pixels(self) -> NDArray[np.uint8]:
        return np.array(self._image.reduce(_OVERSAMPLING))

    def _pixel(self, point: Point) -> Point:
        x, y = point[0] - self._centre[0], point[1] - self._centre[1]
        return self._image.width / 2 + x * self._scale, self._image.height / 2 - y * self._scale

"""Where baked views are kept: one flat array that begins with the sprites."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from rollhouse.envs.rearrange.scene.looks import PLAIN, Looks
from rollhouse.envs.rearrange.scene.room import PLACES
from rollhouse.envs.rearrange.scene.sprites import draw_sprites
from rollhouse.envs.rearrange.scene.texels import Words
from rollhouse.envs.rearrange.scene.views import bake_view, max_words
from rollhouse.errors import InputError

CACHE_BYTES = 2**30  # for colour, and again for geometry: enough for the training apartments at 224 pixels
_MAX_WORDS = 2**31 - 1  # positions are int32


class ViewCache:
    """Bakes a view when it is first asked for, and starts over when full. A view is apartment * len(PLACES) + place."""

    def __init__(
        self, seeds: Sequence[int], resolution: int, geometry: bool, looks: Looks = PLAIN, limit: int = CACHE_BYTES
    ) -> None:
        self._seeds, self._resolution, self._looks = seeds, resolution, looks
        self._sprites = draw_sprites(resolution, looks)
        planes, self._reserve = 1 + geometry, max_words(resolution)
        views = min(max(limit // 4, self._reserve), len(seeds) * len(PLACES) * self._reserve)
        self._first = self._end = self._sprites.words.shape[1]
        self.words = np.empty((planes, self._first + views), np.int32)  # pages are only taken as they are written
        self.words[:, : self._first] = self._sprites.words[:planes]
        self._starts = np.zeros(len(seeds) * len(PLACES), np.int64)

    def locate(self, views: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
        """Where each row's view starts. If they don't fit at once it yields again, with 0 for rows of other turns."""
        starts = self._starts[views]
        if starts.all():
            yield starts
            return
        waiting = np.ones(len(views), bool)
        for view in np.unique(views[starts == 0]).tolist():
            if self._end + self._reserve > self.words.shape[1]:
                starts = self._starts[views] * waiting
                yield starts
                waiting &= starts == 0
                self._starts[:], self._end = 0, self._first
            apartment, place = divmod(view, len(PLACES))
            baked = bake_view(self._seeds[apartment], place, self._resolution, self._sprites, self._looks)
            self.words[:, self._end : self._end + baked.shape[1]] = baked[: len(self.words)]
            self._starts[view] = self._end
            self._end += baked.shape[1]
        yield self._starts[views] * waiting


def bake_all(seeds: Sequence[int], resolution: int, looks: Looks = PLAIN) -> tuple[Words, Words]:
    """The words [2, length] of every view, and where each view starts."""
    if len(seeds) * len(PLACES) * max_words(resolution) // 2 > _MAX_WORDS:
        raise InputError(
            f"{len(seeds)} apartments at resolution {resolution} are too many to keep on a device; "
            "use fewer, a lower resolution, or the CPU"
        )
    sprites = draw_sprites(resolution, looks)
    parts = [sprites.words]
    parts += [bake_view(seed, place, resolution, sprites, looks) for seed in seeds for place in range(len(PLACES))]
    return np.concatenate(parts, 1), np.cumsum([part.shape[1] for part in parts[:-1]], dtype=np.int32)

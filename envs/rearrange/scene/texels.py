"""The two int32 words that describe a cached pixel, so that one gather fetches it and integer arithmetic blends it.

Colour: red, green and blue (already times their opacity) from the lowest byte, then how much of what is behind shows
through, out of `CLEAR`. Geometry: the class (0 where the pixel is not solid), a byte left for the overlay that drew
it, then depth in millimetres.
"""

import numpy as np
from numpy.typing import NDArray

from rollhouse.envs.rearrange.scene.mesh import Floats

Words = NDArray[np.int32]

CLEAR_BITS = 6  # few enough that two channels can be scaled in one word without reaching its sign
CLEAR = 1 << CLEAR_BITS


def colour_words(rgb: Floats, opacity: Floats) -> Words:
    """Pack premultiplied RGB `[..., 3]` and opacity `[...]` into colour words."""
    through = np.rint((1 - opacity) * CLEAR).astype(np.int32)
    ceiling = 255 - (255 * through >> CLEAR_BITS)  # so that blending never carries into the next channel
    channels = np.minimum(np.rint(rgb).astype(np.int32), ceiling[..., None])
    return channels[..., 0] | channels[..., 1] << 8 | channels[..., 2] << 16 | through << 24


def geometry_words(depth: Floats, classes: Floats) -> Words:
    """Pack depths in metres and classes into geometry words."""
    return np.rint(depth * 1000).astype(np.int32) << 16 | classes.astype(np.int32)

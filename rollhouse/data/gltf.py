"""Where glTF's conventions differ from ours, in which z is up and colours are sRGB."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Y_UP = np.array([(1.0, 0, 0), (0, 0, 1), (0, -1, 0)])  # turns our frame into glTF's, in which -z is ahead
_GAMMA = 2.2


def to_linear(colours: ArrayLike) -> NDArray[np.floating[Any]]:
    """From sRGB to linear colours in [0, 1], which glTF uses everywhere but in textures."""
    return np.asarray(colours) ** _GAMMA


def from_linear(colours: ArrayLike) -> NDArray[np.floating[Any]]:
    """The inverse of `to_linear`."""
    return np.asarray(colours) ** (1 / _GAMMA)

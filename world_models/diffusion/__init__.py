"""The diffusion prior, and the public names of the four methods that use it."""

from typing import TYPE_CHECKING

from rollhouse.imports import lazy_exports
from rollhouse.world_models.diffusion.prior import load_prior

if TYPE_CHECKING:
    from rollhouse.methods.dreamcraft3d.lifting import lift
    from rollhouse.methods.fps.restorer import Restorer
    from rollhouse.methods.idempotent_codec.link import CameraLink
    from rollhouse.methods.scalecrafter.textures import draw_textures

__all__ = ["CameraLink", "Restorer", "draw_textures", "lift", "load_prior"]
__getattr__ = lazy_exports(
    __name__,
    {
        "CameraLink": "methods.idempotent_codec.link",
        "Restorer": "methods.fps.restorer",
        "draw_textures": "methods.scalecrafter.textures",
        "lift": "methods.dreamcraft3d.lifting",
    },
)

"""The diffusion prior, and the public names of the four methods that use it."""

from rollhouse.imports import lazy_exports
from rollhouse.world_models.diffusion.prior import load_prior

__all__ = ["load_prior"]
__getattr__ = lazy_exports(
    __name__,
    {
        "CameraLink": "methods.idempotent_codec.link",
        "Restorer": "methods.fps.restorer",
        "draw_textures": "methods.scalecrafter.textures",
        "lift": "methods.dreamcraft3d.lifting",
    },
)

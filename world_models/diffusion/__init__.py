"""One diffusion prior, and four uses of it."""

from rollhouse.world_models.diffusion.dreamcraft import lift
from rollhouse.world_models.diffusion.fps import Restorer
from rollhouse.world_models.diffusion.link import CameraLink
from rollhouse.world_models.diffusion.prior import load_prior
from rollhouse.world_models.diffusion.scalecrafter import draw_textures

__all__ = ["CameraLink", "Restorer", "draw_textures", "lift", "load_prior"]

"""The `fps` wrapper."""

from typing import Any

from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spaces import camera
from rollhouse.envs.wrappers.filters import Folder, ImageFilter, image_space
from rollhouse.envs.wrappers.terms import with_terms_of
from rollhouse.methods.fps.restorer import Restorer
from rollhouse.world_models.diffusion.prior import DEFAULT_PRIOR


class FPSWrapper(ImageFilter):
    """Restore masked, blurred or shrunken frames by a diffusion prior (fps[:PRIOR][,mask=M,blur=SIGMA,runs=N])."""

    @with_terms_of(Restorer)
    def __init__(self, env: BatchedEnv, prior: Folder = DEFAULT_PRIOR, key: str = "", **terms: Any) -> None:
        super().__init__(env)
        name, shape = camera(env.observation_space, key)
        self.restorer = Restorer(shape, prior, **terms).to(env.device)
        self.image_keys = [name]
        self.set_spaces({name: image_space(*self.restorer.size, shape[2])})

    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        return (self.restorer.draws(2 * images - 1, keys)[0].mean(1) + 1) / 2

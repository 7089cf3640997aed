"""Wrappers that draw on a diffusion prior: one restores a damaged camera, and one is a narrow link to it."""

from typing import Literal

from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spaces import camera
from rollhouse.envs.wrappers.defences import Folder, camera_of
from rollhouse.envs.wrappers.filters import ImageFilter, image_space
from rollhouse.envs.wrappers.terms import within
from rollhouse.nn.perception.corruptions import to_frames, to_unit
from rollhouse.world_models.diffusion import fps
from rollhouse.world_models.diffusion.link import BUDGET, START, STEPS, STRENGTH, CameraLink, Received
from rollhouse.world_models.diffusion.prior import DEFAULT_PRIOR


class Restore(ImageFilter):
    """Restore masked, blurred or shrunken frames by a diffusion prior (fps[:PRIOR][,mask=M,blur=SIGMA,runs=N])."""

    def __init__(
        self,
        env: BatchedEnv,
        prior: Folder = DEFAULT_PRIOR,
        mask: str = "",
        blur: float = 0.0,
        height: int = 0,
        width: int = 0,
        noise: float = fps.NOISE,
        steps: int = fps.STEPS,
        particles: int = 1,
        runs: int = 1,
        key: str = "",
    ) -> None:
        super().__init__(env)
        name, shape = camera(env.observation_space, key)
        self.restorer = fps.Restorer(
            shape,
            prior,
            mask=mask,
            blur=blur,
            height=height,
            width=width,
            noise=noise,
            steps=steps,
            particles=particles,
            runs=runs,
        ).to(env.device)
        self.image_keys = [name]
        self.set_spaces({name: image_space(*self.restorer.size, shape[2])})

    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        return (self.restorer.draws(2 * images - 1, keys)[0].mean(1) + 1) / 2


class NarrowLink(ImageFilter):
    """Send frames through the lossy codec in DIR (idempotent-codec:DIR[,budget=BYTES,decoder=perceptual,hops=N])."""

    def __init__(
        self,
        env: BatchedEnv,
        folder: Folder,
        budget: int = BUDGET,
        decoder: Literal["mse", "perceptual"] = "mse",
        hops: int = 1,
        prior: Folder = DEFAULT_PRIOR,
        steps: int = STEPS,
        start: float = START,
        strength: float = STRENGTH,
    ) -> None:
        super().__init__(env)
        self.link = CameraLink(folder, budget, decoder, prior, steps=steps, start=start, strength=strength)
        self.image_keys = [camera_of(env, self.link.model.key, self.link.model.channels)]
        self.link.to(env.device).require_shape(*camera(env.observation_space, self.image_keys[0])[1])
        self.hops, self.capturable = within("idempotent-codec's hops", hops, 1), False  # streams are made on the host
        self.latest: Received | None = None

    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        received = self.latest = self.link(to_frames(images), self.hops)
        # An attack's gradient passes the link as if it were the identity.
        return to_unit(received.frames) + (images - images.detach())

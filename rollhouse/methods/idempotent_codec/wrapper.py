"""The `idempotent-codec` wrapper."""

from typing import Any

from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spaces import camera
from rollhouse.envs.wrappers.filters import Folder, ImageFilter, camera_of
from rollhouse.envs.wrappers.terms import with_terms_of, within
from rollhouse.methods.idempotent_codec.link import CameraLink, Received
from rollhouse.nn.corruptions import to_frames, to_unit


class IdempotentCodecWrapper(ImageFilter):
    """Send frames through the lossy codec in DIR (idempotent-codec:DIR[,budget=BYTES,decoder=perceptual,hops=N])."""

    @with_terms_of(CameraLink)
    def __init__(self, env: BatchedEnv, folder: Folder, hops: int = 1, **terms: Any) -> None:
        super().__init__(env)
        self.link = CameraLink(folder, **terms)
        self.image_keys = [camera_of(env, self.link.model.key, self.link.model.channels)]
        self.link.to(env.device).require_shape(*camera(env.observation_space, self.image_keys[0])[1])
        self.hops, self.capturable = within("idempotent-codec's hops", hops, 1), False  # streams are made on the host
        self.latest: Received | None = None

    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        received = self.latest = self.link(to_frames(images), self.hops)
        # An attack's gradient passes the link as if it were the identity.
        return to_unit(received.frames) + (images - images.detach())

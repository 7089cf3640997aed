"""The `atop` wrapper."""

from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.envs.wrappers.filters import Folder, ImageFilter, camera_of
from rollhouse.methods.atop.network import AToP


class AToPWrapper(ImageFilter):
    """Remove adversarial perturbations from the camera's image, by the AToP purifier in DIR (atop:DIR)."""

    def __init__(self, env: BatchedEnv, folder: Folder) -> None:
        super().__init__(env)
        self.model = AToP.load(folder).to(env.device)
        self.image_keys = [camera_of(env, self.model.key, self.model.channels)]

    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        return self.model(images, keys)

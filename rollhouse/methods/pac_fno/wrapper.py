"""The `pac-fno` wrapper."""

from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.envs.wrappers.filters import Folder, ImageFilter, camera_of, image_space
from rollhouse.methods.pac_fno.network import PacFNO


class PacFNOWrapper(ImageFilter):
    """Bring a camera of any size or quality to what the policy knows, by the PAC-FNO in DIR (pac-fno:DIR)."""

    def __init__(self, env: BatchedEnv, folder: Folder) -> None:
        super().__init__(env)
        self.model = PacFNO.load(folder).to(env.device)
        self.image_keys = [camera_of(env, self.model.key, self.model.channels)]
        self.set_spaces({self.image_keys[0]: image_space(*self.model.size, self.model.channels)})

    def change(self, images: Tensor, keys: Tensor) -> Tensor:
        return self.model(images)

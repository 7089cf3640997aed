"""The least memory that a config's rollouts and minibatches take, so that a slip of some zeros is refused at once."""

import math

import numpy as np
import torch

from rollhouse.engine import distributed
from rollhouse.engine.memory import require_memory
from rollhouse.engine.spaces import is_image, layout, leaves
from rollhouse.engine.spec import EnvSpec
from rollhouse.runs.config import Config

BARE_STEP = 48  # an action, a reward, flags and the tally's sums
COPIES = 2  # an update reorders what it learns from


def require_room(config: Config, device: torch.device, spec: EnvSpec | None = None) -> None:
    """Without a `spec`, which needs the env to be built, observations count as nothing."""
    envs, step = config.num_envs // distributed.world_size(), _step_bytes(config, spec)
    sizes = f"num_envs {config.num_envs:,} and rollout_steps {config.rollout_steps:,}"
    require_memory(COPIES * envs * config.rollout_steps * step, f"a rollout of {sizes}", device)
    if hasattr(config, "replay_size") and (batch := getattr(config, "minibatch_size", 0)):  # drawn with replacement
        activations = 8 * sum(getattr(config, "hidden_sizes", ()))
        share = batch // distributed.world_size()
        require_memory(share * (step + activations), f"a minibatch_size of {batch:,}", device)


def _step_bytes(config: Config, spec: EnvSpec | None) -> int:
    if spec is None:
        return BARE_STEP
    shrinks_images = getattr(config, "vision", "") or hasattr(config, "image_size")
    kept = [layout(leaf) for leaf in leaves(spec.observation_space).values() if not (shrinks_images and is_image(leaf))]
    observation = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in kept)
    return math.prod(spec.agent_shape) * (BARE_STEP + observation)

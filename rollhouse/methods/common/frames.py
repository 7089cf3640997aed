"""What the fitters share that learn from an env's frames alone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollhouse.engine.config import setting, without
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spaces import camera
from rollhouse.engine.spec import EnvSpec
from rollhouse.errors import InputError
from rollhouse.methods.common.distillation import visited
from rollhouse.methods.common.dynamics import player_of
from rollhouse.methods.common.settings import COMPRESSION
from rollhouse.methods.common.supervised import SupervisedConfig


@dataclass(kw_only=True)
@without(*COMPRESSION)
class FramesConfig(SupervisedConfig):
    run: str = setting("", "Who plays: a run, pretrained:NAME or expert. Without one, actions are random.")
    dataset: str = setting("", "A Minari dataset whose frames to learn from, in place of play.")
    key: str = setting("", "The observation to learn; by default, the only image, or rgb.")
    frames: int = setting(5000, "How many frames to gather. A tenth only score the model.", low=2)


def gather_frames(config: FramesConfig, env: BatchedEnv) -> Tensor:
    key = camera(env.observation_space, config.key)[0]
    if config.dataset:
        return _recorded(config, EnvSpec.of(env), key).to(env.device)
    return visited(player_of(config.run, env), env, config.frames, config.seed)[f"obs.{key}"].flatten(0, -4)


def _recorded(config: FramesConfig, spec: EnvSpec, key: str) -> Tensor:
    from rollhouse.data.dataset import read_dataset

    dataset, found, count = read_dataset(config.dataset), [], 0
    spec.require_fit(EnvSpec(dataset.observation_space, dataset.action_space), f"{config.dataset} doesn't fit the env")
    for episode in dataset.episodes():
        found.append(episode.obs[key])
        if (count := count + len(found[-1])) >= config.frames:
            break
    if count < 2:
        raise InputError(f"{config.dataset} has {count} frames, and at least 2 are needed")
    return torch.from_numpy(np.concatenate(found)[: config.frames])

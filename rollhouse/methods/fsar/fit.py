"""`rollhouse fit fsar`: a lossless codec for one env's frames."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rollhouse.data.codecs import open_codec
from rollhouse.engine import random
from rollhouse.engine.config import setting
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.tensors import Tensors
from rollhouse.methods.common.frames import FramesConfig, FramesFitter
from rollhouse.methods.common.supervised import ModelHolder
from rollhouse.methods.common.verdict import verdict
from rollhouse.methods.fsar.codec import FSAR
from rollhouse.methods.fsar.network import FSARModel


@dataclass(kw_only=True)
class FSARConfig(FramesConfig):
    """The settings of `fit fsar`."""

    policy_fields = ("key", "codes", "width")

    crop: int = setting(32, "The side of the crops that it learns from.", low=2)
    codes: int = setting(32, "The codebook size. The prior's table grows with its cube.", 2, 256)
    width: int = setting(32, "The channels of the encoder and of the decoder.", 1, 128)
    quantizer: Literal["sthq", "vq"] = setting("sthq", "How gradients pass the choice of the nearest code.")
    quantising_weight: float = setting(1.0, "The weight of the quantisation (commitment) loss.", low=0)


class FSARFitter(FramesFitter):
    """A lossless codec for an env's frames, for datasets and replay."""

    Config, Model = FSARConfig, FSARModel.untrained
    config: FSARConfig
    checkpointed = ("optimizer",)

    def __init__(self, config: FSARConfig, policy: ModelHolder, env: BatchedEnv) -> None:
        super().__init__(config, policy, env)
        self.collect_frames()
        self.optimizer = self.build_optimizer(policy.model)

    def learn(self, key: Tensor, steps: int) -> Tensors:
        frames, crop = self.sample_batch(random.fold(key, 0))["frames"], self.config.crop
        # Corners lie on even pixels, as the latent grid's do in a whole frame.
        room = torch.tensor([max(0, side - crop) // 2 + 1 for side in frames.shape[1:3]], device=key.device)
        top, left = (2 * random.integers(random.fold(key, 1), 2, room)).tolist()
        losses = self.policy.model.losses(frames[:, top : top + crop, left : left + crop], random.fold(key, 2))
        total = losses["pixels"] + losses["latents"] + self.config.quantising_weight * losses["quantising"]
        self.optimizer.minimize(total, self.phase(steps, 0)[1])
        return {f"loss/{name}": loss.detach() / math.log(2) for name, loss in losses.items()}

    def held_out_metrics(self) -> dict[str, float]:
        self.policy.model.compile_tables()
        codec, frames = FSAR.of(self.policy.model), self.held_out["frames"].cpu().numpy()
        bits = 8 * sum(map(len, codec.encode(frames))) / frames.size
        return {"codec/bits_per_value": bits, "codec/codes_used": len(codec.latents(frames).unique())}

    def verdicts(self) -> list[str]:
        frames = self.held_out["frames"].cpu().numpy()
        own, plain = ([*map(len, codec.encode(frames))] for codec in (FSAR.of(self.policy.model), open_codec("zstd")))
        return [verdict("bytes a frame", own, "for zstd", plain, lower_is_better=True)]

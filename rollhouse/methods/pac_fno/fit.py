"""`rollhouse fit pac-fno`: a front end through which a policy decides as it would on its own clean camera."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollhouse.api.registry import agent_class
from rollhouse.engine import random
from rollhouse.engine.agent import Policy
from rollhouse.engine.config import setting
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import unknown_name
from rollhouse.methods.attacks.policy_outputs import DifferentiablePolicy
from rollhouse.methods.common.distillation import TARGET, CameraConfig, CameraFitter
from rollhouse.methods.common.supervised import ModelHolder
from rollhouse.methods.pac_fno.network import PacFNO, TunedPolicy
from rollhouse.nn.corruptions import CORRUPTIONS, resized


@dataclass(kw_only=True)
class PacFNOConfig(CameraConfig):
    """The settings of `fit pac-fno`."""

    policy_fields = ("key", "branches", "blocks", "modes")

    branches: int = setting(2, "Parallel branches.", low=1)
    blocks: int = setting(1, "Fourier blocks in a branch.", low=1)
    modes: int = setting(0, "Mix only so many of the lowest frequencies, as an ordinary FNO does; 0 for all.", low=0)
    scales: tuple[float, ...] = setting((0.25, 0.375, 0.5, 1.0), "Stage 2's sizes, as shares of the policy's.", 0.01, 8)
    corruptions: tuple[str, ...] = setting(("noise", "fog"), "What to train against: noise, blur, fog, occlusion.")
    joint_share: float = setting(0.0, "The share of the steps in stage 1, which also tunes a copy of the policy.", 0, 1)
    joint_rate: float = setting(0.1, "That copy's learning rate, as a fraction of the front end's.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scales = self.scales or (1.0,)
        for name in set(self.corruptions) - CORRUPTIONS.keys():
            raise unknown_name("corruption", name, CORRUPTIONS)


class PacFNOFitter(CameraFitter):
    """A front end for cameras of any resolution and quality, for the pac-fno wrapper."""

    Config, Model = PacFNOConfig, PacFNO
    config: PacFNOConfig
    checkpointed = ("optimizer", "policy_optimizer")

    def __init__(self, config: PacFNOConfig, policy: ModelHolder | TunedPolicy, env: BatchedEnv) -> None:
        super().__init__(config, policy, env)
        front: PacFNO = policy.model  # type: ignore[assignment]
        self._size = front.size
        if isinstance(policy, TunedPolicy):
            if not config.init:
                policy.tuned.load_state_dict(copy.deepcopy(self.teacher.policy.state_dict()))
            self.teacher = DifferentiablePolicy(policy.tuned.requires_grad_(True), EnvSpec.of(env))
            self.policy_optimizer = self.build_optimizer(policy.tuned)
        if not config.init:
            front.init_norms(self.degraded(self.held_out, 1.0, torch.tensor(config.seed, device=env.device)))
        self.optimizer = self.build_optimizer(front)

    @classmethod
    def build_policy(cls, config: PacFNOConfig, spec: EnvSpec) -> Policy:
        holder: Any = super().build_policy(config, spec)
        if not config.joint_share:
            return holder
        settings = dict(config.player)
        agent = agent_class(settings.pop("agent"))
        tuned = agent.build_policy(agent.Config.from_settings(agent.Config.migrated(settings)), spec)
        return TunedPolicy(holder.model, tuned)

    def degraded(self, batch: Tensors, scale: float, key: Tensor | None = None) -> Tensor:
        """The images at `scale`. With a key, half of them are corrupted, by up to 1.5 times the usual strength."""
        images = self.images_of(batch)
        images = resized(images, (max(2, round(scale * self._size[0])), max(2, round(scale * self._size[1]))))
        if key is None or not (names := self.config.corruptions):
            return images.clamp(0, 1)
        parts, strengths = list(images.tensor_split(2 * len(names))), 1.5 * random.uniform(key, len(names))
        for index, (name, strength) in enumerate(zip(names, strengths.tolist(), strict=True)):
            (corrupt, usual), keys = CORRUPTIONS[name], random.bits(random.fold(key, -2 - index), len(parts[index]))
            parts[index] = corrupt(parts[index], strength * usual, keys) if len(keys) else parts[index]
        return torch.cat(parts).clamp(0, 1)

    def outputs_on(self, batch: Tensors, images: Tensor) -> Tensor:
        return super().outputs_on(batch, self.policy.model(images))

    def loss(self, batch: Tensors, scale: float, key: Tensor) -> Tensor:
        outputs = self.outputs_on(batch, self.degraded(batch, scale, key if scale == 1 else None))
        return self.teacher.divergence(outputs, batch[TARGET], self.config.temperature).mean()

    def learn(self, key: Tensor, steps: int) -> Tensors:
        config, batch = self.config, self.sample_batch(random.fold(key, 0))
        joint, learning_rate = self.phase(steps, config.joint_share)
        scale = 1.0 if joint else config.scales[steps // config.minibatch_size % len(config.scales)]
        loss = self.loss(batch, scale, random.fold(key, 1))
        if joint:
            self.policy_optimizer.differentiate(loss, keep_graph=True)
        self.optimizer.minimize(loss, learning_rate)
        if joint:
            self.policy_optimizer.step(learning_rate * config.joint_rate)
        return {"loss/divergence": loss.detach()}

    def held_out_metrics(self) -> dict[str, float]:
        held_out, front = self.held_out, self.policy.model.eval()
        outputs = {scale: self.outputs_on(held_out, self.degraded(held_out, scale)) for scale in self.config.scales}
        front.train()
        return {f"agreement/{scale:g}": self.teacher.agreement(own, held_out[TARGET]) for scale, own in outputs.items()}

    def verdicts(self) -> list[str]:
        held_out, lines = self.held_out, []
        cases = {f"at {scale:g} of the size": self.degraded(held_out, scale) for scale in self.config.scales}
        for name in self.config.corruptions:
            (corrupt, usual), clean = CORRUPTIONS[name], self.images_of(held_out)
            cases[f"under {name}"] = corrupt(clean, usual, torch.arange(len(clean), device=clean.device)).clamp(0, 1)
        self.policy.model.eval()
        for case, images in cases.items():
            plain = super().outputs_on(held_out, resized(images, self._size))
            lines.append(self.agreement_verdict(case, self.outputs_on(held_out, images), "by resizing", plain))
        return lines

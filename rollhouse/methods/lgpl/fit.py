"""`rollhouse fit lgpl`: transfer the sources' boxes to the target's convention, and train a detector on them all."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor

from rollhouse.data.coco import read_coco
from rollhouse.engine import random
from rollhouse.engine.config import setting, without
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.methods.common.settings import COMPRESSION
from rollhouse.methods.common.supervised import ModelHolder, SupervisedConfig, SupervisedFitter, hold_out_every
from rollhouse.methods.common.verdict import verdict
from rollhouse.methods.lgpl.detector import apply_offsets, iou
from rollhouse.methods.lgpl.network import LGPL
from rollhouse.nn.corruptions import to_unit

HELD_OUT_EVERY, MAX_HELD_OUT = 5, 256


@dataclass(kw_only=True)
@without(*COMPRESSION)
class LGPLConfig(SupervisedConfig):
    """The settings of `fit lgpl`."""

    policy_fields = ("key", "width", "classes")

    source: tuple[str, ...] = setting((), "COCO files to transfer, one for each other convention; there may be none.")
    target: str = setting("", "A COCO file in the convention that is wanted.")
    classes: tuple[str, ...] = setting((), "The class names, which are filled in from the target.")
    key: str = setting("", "The observation that the detector will read; by default, the only image, or rgb.")
    width: int = setting(48, "The backbone's channels.", low=2)
    transfer_share: float = setting(0.5, "The share of the steps that train the transfer, before the detector.", 0, 1)
    match_iou: float = setting(0.2, "A proposal is valid from this IoU with a target box of its class.", 0.01, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source = tuple(os.path.abspath(os.path.expanduser(path)) for path in self.source)
        self.target = self.target and os.path.abspath(os.path.expanduser(self.target))
        if self.target and not self.classes:
            self.classes = read_coco(self.target).classes


class LGPLFitter(SupervisedFitter):
    """Box labels moved to another convention, and a detector, for the lgpl wrapper."""

    Config, Model = LGPLConfig, LGPL
    config: LGPLConfig
    supports_teams = True
    checkpointed = ("optimizer", "transfer_optimizer")

    def __init__(self, config: LGPLConfig, policy: ModelHolder, env: BatchedEnv) -> None:
        super().__init__(config, policy, env)
        models: LGPL = self.policy.model
        self.transfer_optimizer, self.optimizer = map(self.build_optimizer, (models.transfer, models.detector))
        self._target, *self._sources = (self._read(path) for path in (config.target, *config.source))
        if len(self._target["slots"]) < 2:
            raise InputError(f"{config.target} needs at least 2 images")
        self.train_set, self.held_out = hold_out_every(self._target, HELD_OUT_EVERY, 1, MAX_HELD_OUT)
        self._labelled: Tensors = {}

    def _read(self, path: str) -> Tensors:
        coco = read_coco(path)
        if not (slots := coco.slots(self.config.classes)).any():
            raise InputError(f"{path} holds no boxes")
        return {"frames": coco.frames(self.policy.model.size).to(self.env.device), "slots": slots.to(self.env.device)}

    def transferred(self, source: Tensors) -> Tensor:
        return self.policy.model.relabel(source["frames"], source["slots"])

    def labelled(self) -> Tensors:
        """The target's images, and the sources' with their transferred boxes."""
        slots = [self._target["slots"], *map(self.transferred, self._sources)]
        widest = max(part.shape[1] for part in slots)
        return {
            "frames": torch.cat([own["frames"] for own in (self._target, *self._sources)]),
            "slots": torch.cat([torch.nn.functional.pad(part, (0, 0, 0, widest - part.shape[1])) for part in slots]),
        }

    def learn(self, key: Tensor, steps: int) -> Tensors:
        models: LGPL = self.policy.model
        transferring, learning_rate = self.phase(steps, self.config.transfer_share if self._sources else 0)
        if not transferring:
            if not self._labelled:
                self._tune()
                self._labelled = self.labelled()
            batch = self.sample_batch(key, self._labelled)
            loss = models.detector.loss(to_unit(batch["frames"]), batch["slots"])
            self.optimizer.minimize(loss, learning_rate)
            return {"loss/detector": loss.detach()}
        self._labelled, transfer = {}, models.transfer.train()
        index = steps // self.config.minibatch_size % len(self._sources)
        source = self.sample_batch(random.fold(key, 0), self._sources[index])
        target = self.sample_batch(random.fold(key, 1))
        target = {name: part[: len(part) // 2 + 1] for name, part in target.items()}
        features = transfer.backbone(to_unit(torch.cat([source["frames"], target["frames"]])))
        of_source, of_target = features.split([len(source["frames"]), len(target["frames"])])
        generator_loss = transfer.generators[index].loss(of_source, source["slots"])  # type: ignore[operator]
        transfer_loss = transfer.head_loss(of_target, target["slots"], index, random.fold(key, 2))
        self.transfer_optimizer.minimize(generator_loss + transfer_loss, learning_rate)
        return {"loss/generator": generator_loss.detach(), "loss/transfer": transfer_loss.detach()}

    def _tune(self) -> None:
        if self._sources:
            self.policy.model.transfer.eval().tune_thresholds(to_unit(self.held_out["frames"]), self.held_out["slots"])

    def held_out_metrics(self) -> dict[str, float]:
        if not self._labelled:
            self._tune()
        return {}

    def verdicts(self) -> list[str]:
        """No image has both conventions, so the sources' boxes are those that their generators draw."""
        transfer, lines = self.policy.model.transfer.eval(), []
        features = transfer.backbone(to_unit(self.held_out["frames"]))
        for index, path in enumerate(self.config.source):
            drawn, nearest = transfer.proposals(features, self.held_out["slots"], index)
            if not (found := transfer.valid(drawn, nearest) & (drawn[..., 5] > 0.3)).any():
                lines.append(f"it finds no held-out box in the style of {path}, so its transfer can't be trusted")
                continue
            moved = apply_offsets(drawn[..., 1:5], transfer.refine(features, drawn)[0])
            own, plain = (iou(boxes, nearest[..., 1:])[found] for boxes in (moved, drawn[..., 1:5]))
            lines.append(verdict(f"IoU with the target, of boxes in the style of {path}", own, "untransferred", plain))
        return lines or ["there is no source, so nothing was transferred; the detector has learned the target's boxes"]

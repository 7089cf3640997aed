"""`rollhouse fit recat`: pre-training the tree encoder on an env's texts."""

from dataclasses import dataclass
from pathlib import Path

import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.report_section import ReportSection
from rollhouse.engine.spaces import as_dict, leaves
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.llm_bridges.table import decode_rows
from rollhouse.methods.common.first_observations import FirstObservationsConfig, FirstObservationsFitter
from rollhouse.methods.common.supervised import ModelHolder
from rollhouse.methods.common.verdict import verdict
from rollhouse.methods.recat.encoder import TREE_FIELDS, TreeEncoder, TreeSettings

HELD_OUT_BATCH = 128


@dataclass(kw_only=True)
class RecatConfig(TreeSettings, FirstObservationsConfig):
    """The settings of `fit recat`."""

    policy_fields = TREE_FIELDS


class RecatFitter(FirstObservationsFitter):
    """A text encoder that finds trees, for --text-init or the recat wrapper."""

    Config = RecatConfig
    checkpointed = ("optimizer",)

    def __init__(self, config: RecatConfig, policy: ModelHolder, env: BatchedEnv) -> None:
        super().__init__(config, policy, env, _text_keys(EnvSpec.of(env)))

    @classmethod
    def build_policy(cls, config: RecatConfig, spec: EnvSpec) -> ModelHolder:
        _text_keys(spec)
        return ModelHolder(TreeEncoder(config.to_settings()))

    @classmethod
    def report_sections(cls, run: Path, policy: ModelHolder, env: BatchedEnv) -> list[ReportSection]:
        assert isinstance(policy.model, TreeEncoder)
        texts = decode_rows(as_dict(env.reset(seed=0).obs)[_text_keys(EnvSpec.of(env))[0]])
        return [ReportSection(f"Tree {number}", tree) for number, tree in enumerate(policy.model.trees(texts), 1)]

    def examples(self, observations: Tensors) -> Tensors:
        return {key: self.policy.model.hasher(text) for key, text in observations.items()}

    def loss(self, batch: Tensors, key: Tensor) -> tuple[Tensor, Tensors]:
        words, parser, _ = self.policy.model.losses(torch.cat([*batch.values()]), key)
        return words + parser, {"loss/words": words.detach(), "loss/parser": parser.detach()}

    def held_out_metrics(self) -> dict[str, float]:
        batch = {key: ids[:HELD_OUT_BATCH] for key, ids in self.held_out.items()}
        _, losses = self.loss(batch, torch.tensor(0, device=self.env.device))
        return {"model/held_out_words": losses["loss/words"].item()}

    def verdicts(self) -> list[str]:
        model, (known, held_out) = (
            self.policy.model,
            (torch.cat([*s.values()]) for s in (self.train_set, self.held_out)),
        )
        counts = known[:, ::2].flatten().long().bincount(minlength=model.vocabulary.out_features) + 0.01
        surprise, parts = (counts[1:].sum() / counts).log(), held_out.split(16)  # word 0 is padding
        own = [model.losses(ids, torch.tensor(n, device=ids.device))[0].item() for n, ids in enumerate(parts)]
        plain = [surprise[words[words > 0]].mean().item() for words in (ids[:, ::2].long() for ids in parts)]
        return [verdict("nats for a masked word", own, "by word frequencies", plain, lower_is_better=True)]


def _text_keys(spec: EnvSpec) -> list[str]:
    if not (keys := [key for key, leaf in leaves(spec.observation_space).items() if isinstance(leaf, spaces.Text)]):
        raise InputError("recat learns from text, and the env's observation has none")
    return keys

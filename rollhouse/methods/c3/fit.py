"""`rollhouse fit c3`: connecting an env's instructions to its pictures of the same goals."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollhouse.engine.config import setting
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.tensors import Tensors
from rollhouse.llm_bridges.encoders import SENTENCE_MODEL
from rollhouse.llm_bridges.goals import GoalAdapter, collapsed, connection_loss, gap_diagnostics
from rollhouse.llm_bridges.table import decode_rows
from rollhouse.methods.common.first_observations import FirstObservationsConfig, FirstObservationsFitter
from rollhouse.methods.common.supervised import ModelHolder
from rollhouse.methods.common.verdict import verdict

MAX_AVERAGED, RETRIEVED_AMONG = 1024, 20


@dataclass(kw_only=True)
class C3Config(FirstObservationsConfig):
    """The settings of `fit c3`."""

    policy_fields = ("language_model", "goal_size", "text_key", "picture_key")

    text_key: str = setting("instruction", "The observation with the goal's text.")
    picture_key: str = setting("goal_picture", "The observation with its picture.")
    language_model: str = setting(SENTENCE_MODEL, "The frozen sentence encoder.")
    goal_size: int = setting(64, "The size of the shared embedding.", low=2)
    temperature: float = setting(0.07, "The temperature of the contrastive loss.", low=1e-3)
    noise: float = setting(0.015, "The std of the noise that the wrapper adds in training.", low=0)


class C3Fitter(FirstObservationsFitter):
    """One space for goals in words and in pictures, for the c3 wrapper."""

    Config, Model = C3Config, GoalAdapter
    config: C3Config
    checkpointed = ("optimizer",)

    def __init__(self, config: C3Config, policy: ModelHolder, env: BatchedEnv) -> None:
        super().__init__(config, policy, env, (config.picture_key, config.text_key))

    def examples(self, observations: Tensors) -> Tensors:
        text = observations[self.config.text_key]
        captions = text.unique(dim=0, return_inverse=True)[1]
        return observations | {self.config.text_key: self.policy.model.read(decode_rows(text)), "/caption": captions}

    def loss(self, batch: Tensors, key: Tensor) -> tuple[Tensor, Tensors]:
        loss = connection_loss(*self._connected(batch), batch["/caption"], self.config.temperature)
        return loss, {"loss/connection": loss.detach()}

    def held_out_metrics(self) -> dict[str, float]:
        adapter: GoalAdapter = self.policy.model
        texts, pictures = self._connected({name: values[:MAX_AVERAGED] for name, values in self.train_set.items()})
        adapter.text_mean.copy_(texts.mean(0))
        adapter.picture_mean.copy_(pictures.mean(0))

        gap = {f"gap/{name}": value for name, value in gap_diagnostics(*self._connected(self.held_out)).items()}
        return gap | {"model/retrieval": self._retrieved()[0].float().mean().item()}

    def verdicts(self) -> list[str]:
        found, chance = self._retrieved()
        return [verdict(f"pictures that find their text among {RETRIEVED_AMONG}", found, "by chance", chance)]

    def _retrieved(self) -> tuple[Tensor, Tensor]:
        """For each held-out picture: whether the nearest text of its group is its own, and the chance of that."""
        adapter, (texts, pictures) = self.policy.model, self._connected(self.held_out)
        similarity = collapsed(pictures, adapter.picture_mean) @ collapsed(texts, adapter.text_mean).T
        captions, group = self.held_out["/caption"], torch.arange(len(texts), device=texts.device) // RETRIEVED_AMONG
        together = group.unsqueeze(1) == group
        found = similarity.masked_fill(~together, -2).argmax(1)
        return captions[found] == captions, (together & (captions.unsqueeze(1) == captions)).sum(1) / together.sum(1)

    def _connected(self, batch: Tensors) -> tuple[Tensor, Tensor]:
        adapter: GoalAdapter = self.policy.model
        return adapter.connect_text(batch[adapter.text_key]), adapter.connect_pictures(batch[adapter.picture_key])

"""`rollhouse fit rssm`: the model alone, on the play of a given policy or on a dataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rollhouse.agents.loading import load
from rollhouse.agents.modelling import ModelConfig, ModelLearner, ModelPolicy
from rollhouse.agents.scripted import RandomPolicy
from rollhouse.engine.agent import Decision, Policy, Rollout
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.replay import ReplayBuffer
from rollhouse.engine.spaces import to_tensors
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, prefixed, tree_map
from rollhouse.errors import InputError
from rollhouse.runs.config import setting
from rollhouse.runs.directory import Run
from rollhouse.runs.report.content import Exhibit


@dataclass(kw_only=True)
class FitConfig(ModelConfig):
    run: str = setting("", "A run, or pretrained:NAME, whose policy plays. Without one, actions are random.")
    dataset: str = setting("", "A Minari dataset to learn from, in place of play.")


class Onlooker(ModelPolicy):
    """Holds the model, and acts as a player that is no part of its weights."""

    _player: Policy | None = None

    def follow(self, run: str, env: BatchedEnv) -> None:
        player: Policy = RandomPolicy(env)
        if run:
            loaded = load(run, device=env.device)
            loaded.spec.require_fit(EnvSpec.of(env), f"the policy of {run} doesn't fit the env")
            player = loaded.network
        vars(self)["_player"], self.capturable = player, player.capturable

    @property
    def player(self) -> Policy:
        if self._player is None:
            raise InputError("this run holds a world model and no policy; open it with rollhouse.load_model")
        return self._player

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        return self.player.initial_memory(rows, device)

    def forget(self, memory: Tensors, rows: Tensor) -> Tensors:
        return self.player.forget(memory, rows)

    def drop_caches(self, memory: Tensors) -> Tensors:
        return self.player.drop_caches(memory)

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        decision = self.player.act(step, memory, key, greedy=False)
        record = prefixed("input", self.model.senses.prepare(step.obs))
        return Decision(decision.action, decision.memory, record | {"action": self.model.features_of(decision.action)})


class FitRSSM(ModelLearner):
    """A recurrent model of observations, rewards, costs and ends, as in DreamerV3."""

    Config = FitConfig
    config: FitConfig

    @classmethod
    def build_policy(cls, config: FitConfig, spec: EnvSpec) -> Onlooker:
        return Onlooker(config, spec)

    def __init__(self, config: FitConfig, policy: Onlooker, env: BatchedEnv) -> None:
        super().__init__(config, policy, env)
        policy.follow(config.run, env)
        if config.dataset:
            episodes, self.needs_rollouts = list(self._episodes()), False
            if (total := sum(len(episode["reward"]) for episode in episodes)) < self.window:
                raise InputError(f"{config.dataset} has {total} steps, fewer than sequence_steps ({self.window})")
            self.replay = ReplayBuffer(total, env.device)
            self.store({name: torch.cat([e[name] for e in episodes]).unsqueeze(1) for name in episodes[0]})

    @classmethod
    def exhibits(cls, run: Path, policy: ModelPolicy, env: BatchedEnv) -> list[Exhibit]:
        assert isinstance(policy, Onlooker)
        policy.follow(Run(run).settings["run"], env)
        return super().exhibits(run, policy, env)

    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        metrics: Tensors = {}
        if self.needs_rollouts:
            self.store(rollout.fields)
        if not self.needs_rollouts or self.warmed_up(steps):
            for key in self.keys(steps, self.config.updates):
                metrics = self.fit_model(key, steps)[1]
        return {**metrics}

    def _stateful_parts(self) -> dict[str, object]:
        # A dataset is read again on resuming, so checkpoints need no copy.
        return {
            name: part for name, part in super()._stateful_parts().items() if self.needs_rollouts or name != "replay"
        }

    def _episodes(self) -> Iterator[Tensors]:
        from rollhouse.data.dataset import read_dataset

        name, model, device = self.config.dataset, self.policy.model, self.env.device
        dataset = read_dataset(name)
        model.spec.require_fit(EnvSpec(dataset.observation_space, dataset.action_space), f"{name} doesn't fit the env")
        for episode in dataset.episodes():
            if not len(episode.actions):
                continue
            inputs = model.senses.prepare(to_tensors(episode.obs, device))
            arrays = {"action": episode.actions, "reward": episode.rewards, "terminated": episode.terminated}
            fields = {key: torch.tensor(array, device=device) for key, array in arrays.items()}
            fields |= {"action": model.features_of(fields["action"])}
            fields |= {"elapsed": torch.arange(len(episode.actions), device=device)}
            fields |= prefixed("input", tree_map(lambda values: values[:-1], inputs))
            fields |= prefixed("next", tree_map(lambda values: values[1:], inputs))
            if not all(values.isfinite().all() for values in fields.values()):
                raise InputError(f"the dataset {name} holds a number that is not finite")
            yield fields

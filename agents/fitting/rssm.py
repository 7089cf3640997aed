"""`rollhouse fit rssm`: the model alone, on the play of a given policy or on a dataset."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from rollhouse.agents.fitting.onlooking import FitConfig, Fitter, Onlooker
from rollhouse.agents.modelling import ModelConfig, ModelLearner, ModelPolicy
from rollhouse.engine.agent import Rollout
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Obs, Tensors
from rollhouse.runs.report.content import Exhibit


@dataclass(kw_only=True)
class RSSMConfig(FitConfig, ModelConfig):
    pass


class RSSMOnlooker(Onlooker, ModelPolicy):
    reads_costs = True

    def inputs_of(self, obs: Obs) -> Tensors:
        return self.model.senses.prepare(obs)

    def features_of(self, actions: Tensor) -> Tensor:
        return self.model.features_of(actions)


class FitRSSM(ModelLearner, Fitter):
    """A recurrent model of observations, rewards, costs and ends, as in DreamerV3."""

    Config = RSSMConfig
    checkpointed = ()

    def __init__(self, config: RSSMConfig, policy: RSSMOnlooker, env: BatchedEnv) -> None:
        super().__init__(config, policy, env)
        self._captured_fit = self.captured(self.fit_model)

    @classmethod
    def build_policy(cls, config: RSSMConfig, spec: EnvSpec) -> RSSMOnlooker:
        return RSSMOnlooker(config, spec)

    @classmethod
    def exhibits(cls, run: Path, policy: ModelPolicy, env: BatchedEnv) -> list[Exhibit]:
        return Fitter.exhibits(run, policy, env)

    def learn(self, key: Tensor, steps: int) -> Tensors:
        return self._captured_fit(key, self.rate_factor(steps))[1]

    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        return super().update(rollout, steps) | self.faults

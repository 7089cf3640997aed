"""`rollhouse fit rssm`: the model alone, on the play of a given policy or on a dataset."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from rollhouse.agents.fitting.onlooking import FitConfig, Fitter, Onlooker
from rollhouse.agents.modelling import ModelConfig, ModelLearner, ModelPolicy
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Obs, Tensors
from rollhouse.runs.report.content import Exhibit


@dataclass(kw_only=True)
class RSSMConfig(FitConfig, ModelConfig):
    pass


class RSSMOnlooker(Onlooker, ModelPolicy):
    def inputs_of(self, obs: Obs) -> Tensors:
        return self.model.senses.prepare(obs)

    def features_of(self, actions: Tensor) -> Tensor:
        return self.model.features_of(actions)


class FitRSSM(ModelLearner, Fitter):
    """A recurrent model of observations, rewards, costs and ends, as in DreamerV3."""

    Config = RSSMConfig

    @classmethod
    def build_policy(cls, config: RSSMConfig, spec: EnvSpec) -> RSSMOnlooker:
        return RSSMOnlooker(config, spec)

    @classmethod
    def exhibits(cls, run: Path, policy: ModelPolicy, env: BatchedEnv) -> list[Exhibit]:
        return Fitter.exhibits(run, policy, env)

    def learn(self, key: Tensor, steps: int) -> Tensors:
        return self.fit_model(key, steps)[1]

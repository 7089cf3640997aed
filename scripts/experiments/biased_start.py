"""HASAC with every actor starting near the matrix game's poor equilibrium."""

import torch

from rollhouse.agents.hasac.agent import HASAC, HASACConfig
from rollhouse.agents.hasac.networks import Actors
from rollhouse.engine.spec import EnvSpec

START = (0.6, 0.2, 0.2)


class BiasedHASAC(HASAC):
    @classmethod
    def build_policy(cls, config: HASACConfig, spec: EnvSpec) -> Actors:
        policy = super().build_policy(config, spec)
        for actor in policy.members:
            *_, weight, bias = actor.network.parameters()
            weight.detach().zero_()
            bias.detach().copy_(torch.tensor(START).log())
        return policy

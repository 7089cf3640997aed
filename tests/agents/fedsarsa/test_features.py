import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rollhouse.agents.fedsarsa.agent import FedSARSA
from rollhouse.engine.spaces import Codec, to_tensors
from rollhouse.engine.spec import EnvSpec

UNIT = spaces.Box(0, 1, (1,))
MIXED = spaces.Dict(b=spaces.Box(-2, 2, (2,)), a=spaces.Discrete(3, start=-1), c=spaces.MultiBinary(1))


def dense(obs_space, action_space, obs, **settings):
    """φ as `[observations, actions, d]`, for the actions that a greedy policy chooses among."""
    policy = FedSARSA.build_policy(FedSARSA.Config(candidates=4, **settings), EnvSpec(obs_space, action_space))
    positions, values = torch.broadcast_tensors(*policy.features(obs, policy.grid))
    return torch.zeros(*values.shape[:2], policy.features.size).scatter_add(2, positions, values)


@pytest.mark.parametrize("features", ["one-hot", "tiles", "fourier", "linear"])
@pytest.mark.parametrize("actions", [spaces.Discrete(3, start=5), spaces.Box(-1, 3, (2,))])
def test_features_are_at_most_1_long_and_tell_actions_apart(features, actions):
    MIXED.seed(0)
    samples = [Codec(MIXED).encode(MIXED.sample()) for _ in range(20)]
    obs = to_tensors({key: np.stack([sample[key] for sample in samples]) for key in samples[0]}, torch.device("cpu"))
    found = dense(MIXED, actions, obs | {"b": obs["b"] * 2}, features=features, bins=4, tilings=4, order=1)
    assert found.norm(dim=-1).min() > 0 and found.norm(dim=-1).max() <= 1 + 1e-6
    assert len(found[0].unique(dim=0)) == found.shape[1] and len(found[:, 0].unique(dim=0)) > 5


def test_tiles_overlap_less_with_distance():
    points = torch.tensor([[0.01], [0.135], [0.26], [1.0]])
    found = dense(UNIT, spaces.Discrete(1), points, features="tiles", bins=4, tilings=8)[:, 0]
    assert (found @ found[0]).tolist() == pytest.approx([1, 0.5, 0, 0])


def test_classes_are_remainders():
    found = dense(spaces.Discrete(100), spaces.Discrete(100), torch.tensor([57]), features="one-hot", classes=5)
    assert found[0].argmax(1).equal(2 * 5 + torch.arange(100) % 5)


def test_fourier_features_are_cosines_in_a_block_for_each_action():
    found = dense(UNIT, spaces.Discrete(2), torch.tensor([[1 / 3]]), features="fourier", order=2)[0, 1]
    assert (found / found[3]).tolist() == pytest.approx([0, 0, 0, 1, 0.5, -0.5 / math.sqrt(2)])

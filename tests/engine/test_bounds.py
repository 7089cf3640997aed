import numpy as np
import pytest
import torch
from gymnasium import spaces
from outside_envs import Echo

import rollhouse
from rollhouse.engine.spaces import Codec
from rollhouse.engine.spec import EnvSpec
from rollhouse.errors import InputError
from rollhouse.nn.actions import Categorical, Gaussian, require_bounds

SEEN = spaces.Discrete(2)


@pytest.mark.parametrize(("top", "dtype"), [(2e6, np.float32), (1e20, np.float64), (10**8, np.int32)])
def test_finite_bounds_are_bounds_however_wide(top, dtype):
    require_bounds(space := spaces.Box(0, top, (1,), dtype), "hasac")
    assert Gaussian(space).to_action(torch.tensor([0.5])).item() == pytest.approx(0.75 * top)


@pytest.mark.parametrize(
    ("top", "dtype"), [(np.inf, np.float32), (np.finfo("f").max, np.float32), (1e300, np.float64), (np.inf, np.int64)]
)
def test_a_dtypes_extremes_stand_for_none(top, dtype):
    space = spaces.Box(-top, top, (1,), dtype)
    assert Gaussian(space).to_action(torch.tensor([3.0])).item() == 3
    with pytest.raises(InputError, match="needs bounds"):
        require_bounds(space, "hasac")


def test_action_bounds_must_fit_but_not_their_dtype():
    ours = EnvSpec(SEEN, spaces.Box(-0.1, 0.1, (2,)))
    ours.require_fit(EnvSpec(SEEN, spaces.Box(-0.1, 0.1, (2,), np.float64)), "no fit")
    with pytest.raises(InputError, match=r"bounds of the action should be -0.1 to 0.1, and is -0.1 to \[0.1, 2\]"):
        ours.require_fit(EnvSpec(SEEN, spaces.Box(-0.1, np.float32([0.1, 2]))), "no fit")


def narrow_discrete(count, dtype):
    try:
        return spaces.Discrete(count, dtype=dtype)
    except TypeError:  # before Gymnasium 1.3
        space = spaces.Discrete(count)
        space.dtype = np.dtype(dtype)
        return space


@pytest.mark.parametrize(
    "space", [narrow_discrete(3, np.int32), narrow_discrete(255, np.uint8), spaces.MultiDiscrete([200, 90], np.uint8)]
)
def test_discrete_actions_keep_their_dtype(space):
    class Typed(Echo):
        def step(self, action):
            assert action.dtype == space.dtype
            return super().step(action)

    head = Categorical(space)
    action = head.to_action(head.choose(torch.arange(head.input_size)[None].float(), None, None, greedy=True))
    env = rollhouse.make(Typed, 1, "cpu", workers=0, max_episode_steps=2, action_space=space)
    env.reset()
    assert env.step(action).reward.item() == 1
    stored = EnvSpec.from_json(EnvSpec.of(env).to_json()).action_space
    assert Codec(stored).decode({"": action.numpy()}, 0).dtype == space.dtype

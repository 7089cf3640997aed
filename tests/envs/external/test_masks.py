import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from outside_envs import Echo
from pettingzoo.utils import BaseParallelWrapper
from quirky_envs import Pair, Slots

import rollhouse
from rollhouse.engine.mask_forms import mask_rows, recorded_masks
from rollhouse.engine.spaces import sampling_mask
from rollhouse.errors import EnvError, InputError

MASK = [0, 1, 1]
THREE, PARTS, BITS = spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)


def first_mask(factory):
    mask = rollhouse.make(factory, 1, "cpu", workers=0, max_episode_steps=2).reset().action_mask
    return None if mask is None else mask[0].int().tolist()


def env_with(observed=None, info=None, **attributes):
    def reset(self, **_):
        return observed or 0, info or {}

    space = observed and spaces.Dict({key: spaces.MultiBinary(3) for key in observed})
    step = {"reset": reset, "step": lambda self, action: (reset(self)[0], 0, False, False, info or {})}
    return type("Masked", (Echo,), step | attributes)(space, THREE)


@pytest.mark.parametrize(
    "form",
    [
        {"action_masks": lambda self: MASK},
        {"action_mask": lambda self: torch.tensor(MASK)},
        {"get_action_mask": lambda self: np.float32(MASK)},
        {"valid_action_mask": lambda self: np.array([MASK], bool)},
        {"action_mask": np.int8(MASK)},
        {"action_masks": property(lambda self: MASK)},
        {"info": {"action_masks": MASK}},
        {"observed": {"action_mask": np.int8(MASK)}},
        {"observed": {"obs": np.int8([1, 0, 0]), "mask": np.int8(MASK)}},
        {"info": {"action_mask": [1, 1, 1]}, "action_masks": lambda self: MASK},
        {"info": {"action_mask": MASK}, "action_mask": [1, 1, 1]},
    ],
)
def test_a_mask_is_found_through_wrappers(form):
    assert first_mask(lambda: gym.wrappers.TimeLimit(gym.Wrapper(env_with(**form)), 9)) == MASK


def test_a_stacked_observation_gives_its_newest_mask():
    def stacked():
        env = env_with({"action_mask": np.int8(MASK)})
        return gym.wrappers.FrameStackObservation(env, 4, padding_type="zero")

    assert first_mask(stacked) == MASK


@pytest.mark.parametrize(
    "form",
    [{"action_mask": True}, {"action_mask": lambda self, state: MASK}, {"observed": {"mask": np.int8(MASK)}}],
)
def test_what_only_has_a_masks_name_is_left_alone(form):
    assert first_mask(lambda: env_with(**form)) is None


@pytest.mark.parametrize(
    ("mask", "cause"), [([1, 1], r"shape \(2,\)"), ([0, -np.inf, 0], "1 for each legal"), ([0, 0, 0], "no legal")]
)
def test_a_bad_mask_is_refused(mask, cause):
    with pytest.raises(EnvError, match=cause):
        first_mask(lambda: env_with(action_masks=lambda self: mask))


@pytest.mark.parametrize(
    "form",
    [
        {"action_mask": lambda self, agent: MASK if agent == "b" else [1, 0, 0]},
        {"action_masks": lambda self: {"b": MASK, "a": [1, 0, 0]}},
        {"action_masks": np.array([[1, 0, 0], MASK])},
    ],
)
def test_a_team_gives_a_mask_for_each_agent(form):
    assert first_mask(lambda: BaseParallelWrapper(type("Masked", (Pair,), form)())) == [[1, 0, 0], MASK]


@pytest.mark.parametrize(
    ("space", "mask", "batch", "rows"),
    [
        (PARTS, (np.int8([0, 1]), np.int8([1, 0, 1])), (), [0, 1, 1, 0, 1]),
        (PARTS, [[0, 1], [1, 0, 1]], (), [0, 1, 1, 0, 1]),
        (PARTS, (np.eye(2), np.eye(2, 3)), (2,), [[1, 0, 1, 0, 0], [0, 1, 0, 1, 0]]),
        (PARTS, [([1, 0], [1, 0, 0]), ([0, 1], [0, 1, 0])], (2,), [[1, 0, 1, 0, 0], [0, 1, 0, 1, 0]]),
        (THREE, (np.array(MASK), np.array([1, 0, 0])), (2,), [MASK, [1, 0, 0]]),
        (BITS, np.int8([0, 1, 2]), (), [1, 0, 0, 1, 1, 1]),
        (BITS, [False, True, True], (), [1, 0, 1, 1, 1, 1]),
        (BITS, [[1, 0], [0, 1], [1, 1]], (), [1, 0, 0, 1, 1, 1]),
    ],
)
def test_each_librarys_layout_gives_the_same_rows(space, mask, batch, rows):
    assert mask_rows(mask, space, batch).astype(int).tolist() == rows


def test_gymnasium_samples_bits_under_our_mask():
    assert sampling_mask(BITS, np.array([1, 0, 0, 1, 1, 1])).tolist() == [0, 1, 2]


def test_a_dataset_gives_its_masks_only_where_they_line_up():
    masks, seen = np.eye(3, dtype=np.int8), spaces.Dict(action_mask=BITS)
    assert recorded_masks({"action_mask": masks}, {}, seen, THREE, 2).tolist() == masks[:2].astype(bool).tolist()
    assert recorded_masks(masks, {"action_mask": masks[1:]}, BITS, THREE, 2) is None


def test_masked_bits_hold_in_training_evaluation_and_a_loaded_policy(tmp_path):
    settings = {"env_kwargs": {"workers": 0}, "num_envs": 2, "rollout_steps": 16, "eval_episodes": 8}
    run = rollhouse.train("ppo", "quirky_envs:Slots", steps=32, out=tmp_path / "r", progress=False, **settings)
    policy, env = rollhouse.load(run.path), Slots()
    obs, _ = env.reset(seed=0)
    for _ in range(20):  # the env refuses an illegal action
        obs = env.step(policy.act(obs, env.action_masks(), sample=True))[0]
    with pytest.raises(InputError, match="no legal choice"):
        policy.act(obs, [0, 0, 1, 1, 1, 1])

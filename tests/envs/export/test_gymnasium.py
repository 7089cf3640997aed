import copy
import functools
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from native_ids import SINGLE_AGENT_IDS
from toy_envs import ORDERS, Corridor, Relay

import rollhouse
from rollhouse.envs.export import to_gymnasium, to_gymnasium_vector
from rollhouse.errors import InputError

CARTPOLE = "rollhouse/CartPole-v1"
CORRIDOR = gym.envs.registration.EnvSpec(
    "Corridor-v0",
    entry_point="rollhouse.envs.export.gymnasium:make_single",
    vector_entry_point="rollhouse.envs.export.gymnasium:make_vector",
    max_episode_steps=7,
    kwargs={"batched": "toy_envs:Corridor"},
)


def checker_warnings(env):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_env(env.unwrapped)
    return [str(warning.message) for warning in caught if "WARN" in str(warning.message)]


def episode_length(env, action):
    env.reset(seed=0)
    return next(length for length in range(1, 1000) if np.any(env.step(action)[2:4]))


@pytest.mark.parametrize("env_id", [CORRIDOR, "LangRearrange-v0"])
@pytest.mark.parametrize("kwargs", [{}, {"text_as_bytes": True}])
def test_gymnasiums_checker_has_nothing_to_say(env_id, kwargs):
    assert checker_warnings(gym.make(env_id, **kwargs)) == []


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_the_checker_only_dislikes_the_spaces_that_gymnasium_chose(name):
    assert all("Box" in message and "space" in message for message in checker_warnings(gym.make(f"rollhouse/{name}")))


@pytest.mark.parametrize("env_id", SINGLE_AGENT_IDS)
def test_specs_agree_with_the_batch_and_hold_only_json(env_id):
    env, batch = gym.make(env_id), rollhouse.make(env_id, num_envs=1, device="cpu", seed=3)
    assert env.spec.max_episode_steps == batch.max_episode_steps
    again = gym.make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    assert data_equivalence(again.reset(seed=3), to_gymnasium(batch).reset(), exact=True)


@pytest.mark.parametrize("limit", [5, 230])
def test_max_episode_steps_shortens_and_lengthens(limit):
    make = {"id": "rollhouse/Pendulum-v1", "max_episode_steps": limit}
    assert episode_length(gym.make(**make), [0.0]) == limit
    assert episode_length(gym.make_vec(**make, num_envs=2), [[0.0]] * 2) == limit


def test_a_single_env_gives_python_values_and_the_expert_solves_a_chosen_task():
    env = gym.make(CORRIDOR)
    obs, info = env.reset(seed=0, options={"task": 1})
    assert obs["order"] == ORDERS[1] and env.unwrapped.task_splits[info["task"]] == "german"
    assert [type(info[key]) for key in ("success", "cost", "task")] == [bool, float, int]
    assert info["action_mask"][env.action_space.sample(info["action_mask"])]
    terminated = truncated = False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, info = env.step(env.unwrapped.expert_action())
    assert (obs["cell"], reward, terminated, info["success"]) == (6, 0.875, True, True)


def test_an_unseeded_first_reset_is_random_unless_the_env_was_given_a_seed():
    for make in (gym.make, functools.partial(gym.make_vec, num_envs=2)):
        assert not np.array_equal(make(CARTPOLE).reset()[0], make(CARTPOLE).reset()[0])
        assert np.array_equal(make(CARTPOLE, seed=4).reset()[0], make(CARTPOLE).reset(seed=4)[0])


def test_render_modes_including_the_derived_ones(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    env = gym.make(CORRIDOR, render_mode="ansi_list")
    cells = [env.reset(seed=0)[0]["cell"], env.step(0)[0]["cell"]]
    assert env.render() == ["." * cell + "@" for cell in cells]
    vector = gym.make_vec(CORRIDOR, 2, render_mode="top_down")
    assert np.array_equal(vector.reset(seed=0)[0]["rgb"], vector.render())
    with pytest.warns(UserWarning, match="HumanRendering"), gym.make(CARTPOLE, render_mode="human") as env:
        env.reset()
        assert env.screen_size == (600, 400)


def test_a_copy_of_an_env_goes_on_alone():
    env = gym.make(CARTPOLE)
    env.reset(seed=0)
    twin = copy.deepcopy(env)
    assert data_equivalence(env.step(1), twin.step(1), exact=True)


def assert_same_result(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], tuple(theirs.values())
    if isinstance(theirs, tuple) or getattr(theirs, "dtype", None) == np.dtype(object):
        for one, other in zip(ours, theirs, strict=True):
            assert_same_result(one, other)
    else:
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_vector_env_equals_gymnasiums_loop_over_single_envs(mode):
    ours = gym.make_vec(CORRIDOR, 4, autoreset_mode=mode)
    theirs = SyncVectorEnv([lambda: to_gymnasium(Corridor())] * 4, autoreset_mode=mode)
    assert ours.metadata["autoreset_mode"] is mode and ours.batch.num_envs == 4
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    ours.action_space.seed(0)
    results = [(ours.reset(seed=[5, 1, 9, 2]), theirs.reset(seed=[5, 1, 9, 2]))]
    for turn in range(60):
        actions = ours.action_space.sample()
        results.append((step := ours.step(actions), theirs.step(actions)))
        assert step[0] in ours.observation_space
        mask = step[2] | step[3]
        if mask.any() and (mode is AutoresetMode.DISABLED or turn % 3 == 0):
            seeds = [None, turn, None, turn]
            results.append(tuple(env.reset(seed=seeds, options={"reset_mask": mask}) for env in (ours, theirs)))
    for got, wanted in results:  # compared late, so that a reused array would show
        assert_same_result(got, wanted)


def test_the_vector_env_takes_tasks_and_gymnasiums_wrappers():
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec(CORRIDOR, 3))
    assert envs.reset(seed=0, options={"task": [2, 0, 1]})[0]["order"] == (ORDERS[2], ORDERS[0], ORDERS[1])
    for _ in range(8):
        envs.step(envs.unwrapped.expert_action())
    assert len(envs.length_queue) >= 3
    assert list(envs.return_queue) == [1 - 0.125 * length for length in envs.length_queue]


def started(env):
    env.reset(seed=0)
    return env


def step_past_the_end():
    envs = started(gym.make_vec(CORRIDOR, 2, autoreset_mode="Disabled"))
    for _ in range(8):
        envs.step([1, 1])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: to_gymnasium(Corridor(2)), "num_envs=1, not 2"),
        (lambda: to_gymnasium_vector(Relay()), "use to_pettingzoo"),
        (lambda: to_gymnasium(gym.make(CARTPOLE)), "expected a batched env"),
        (lambda: to_gymnasium(Corridor()).step(0), "call reset"),
        (lambda: gym.make(CARTPOLE, render_mode="ansi"), "unknown render mode 'ansi'"),
        (lambda: gym.make_vec(CARTPOLE, autoreset_mode="SameSteps"), "did you mean 'SameStep'"),
        (lambda: gym.make(CARTPOLE).reset(options={"task": 0}), "no task set"),
        (lambda: gym.make(CORRIDOR).reset(options={"task": -1}), "no task -1"),
        (lambda: gym.make(CORRIDOR).reset(options={"task": "t1"}), "no task 't1'"),
        (lambda: started(gym.make(CORRIDOR)).step(0.5), "holds no actions"),
        (lambda: started(gym.make(CORRIDOR)).step(3), "action 3 is outside"),
        (lambda: started(gym.make_vec(CORRIDOR, 2)).step([0]), r"should have \(2,\)"),
        (lambda: gym.make_vec(CORRIDOR, 2).reset(seed=[1]), "1 seeds for 2 envs"),
        (lambda: gym.make_vec(CORRIDOR, 2).reset(seed=[1, -1]), "a seed must be"),
        (lambda: gym.make_vec(CORRIDOR, 2).reset(options={"reset_mask": [0, 1]}), "must be 2 bools"),
        (lambda: gym.make_vec(CORRIDOR, 2).reset(options={"reset_mask": [True, False]}), "first reset"),
        (step_past_the_end, r"envs \[0, 1\] have ended"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(InputError, match=message):
        misuse()

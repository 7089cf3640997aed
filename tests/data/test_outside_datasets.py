import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import rollhouse
from rollhouse.agents.policies.scripted import RandomPolicy
from rollhouse.data import read_dataset
from rollhouse.data.writer import new_dataset
from rollhouse.errors import InputError
from rollhouse.training.evaluator import run_episodes
from rollhouse.training.recorder import Recorder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for authors and links


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "data"))


def store(observations, actions, observation_space, action_space):
    flags = {"rewards": [0.0], "terminations": [True], "truncations": [False]}
    episode = EpisodeBuffer(observations=observations, actions=actions, **flags)
    minari.create_dataset_from_buffers(
        "own-v0", [episode], action_space=action_space, observation_space=observation_space
    )


def clone(env, out, **kwargs):
    settings = {"env_kwargs": {"workers": 0} | kwargs, "num_envs": 1, "rollout_steps": 8, "eval_episodes": 1}
    return rollhouse.train("bc", env, dataset="own-v0", steps=8, out=out, progress=False, **settings)


def test_actions_in_other_units_are_refused(tmp_path):
    seen = gym.make("Pendulum-v1").observation_space
    store(np.zeros((2, 3), np.float32), np.float32([[0.5]]), seen, spaces.Box(-1, 1, (1,)))
    with pytest.raises(InputError, match="bounds of the action should be -2 to 2, and is -1 to 1"):
        clone("Pendulum-v1", tmp_path / "run")


def test_a_stored_observation_is_never_cast_with_loss():
    store(np.float32([[0.25], [1]]), np.array([0]), spaces.Box(0, 255, (1,), np.uint8), spaces.Discrete(2))
    with pytest.raises(InputError, match=r"not uint8, such as 0\.25"):
        list(read_dataset("own-v0").episodes())


def test_fields_that_begin_late_are_recorded_and_cloned(tmp_path):
    info = {"action_mask": [0, 0, 1], "success": True, "cost": 1.0}
    env = rollhouse.make("quirky_envs:Late", 1, "cpu", workers=0, info=info)
    with new_dataset("own-v0", env, "quirky_envs:Late", {}, "random") as writer:
        run_episodes(env, RandomPolicy(env), 2, callbacks=[Recorder(writer)])
    first, second = read_dataset("own-v0").episodes()
    assert first.action_mask is None and second.success
    assert second.action_mask.astype(int).tolist() == [[1, 1, 1], [1, 1, 1], [0, 0, 1]]
    assert clone("quirky_envs:Late", tmp_path / "run", info=info).metrics()[-1]["eval/return"] == 3

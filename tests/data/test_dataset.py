"""Reading datasets that Minari itself wrote."""

import json
import sys
from dataclasses import replace

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from rollhouse.data import read_dataset
from rollhouse.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")  # it asks for authors and links

EPISODE = EpisodeBuffer(
    observations=np.arange(12, dtype=np.float32).reshape(3, 4) / 100,
    actions=np.array([1, 0]),
    rewards=[1.0, 2.0],
    terminations=[False, True],
    truncations=[False, True],
)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def cartpole_dataset(*episodes, **kwargs):
    minari.create_dataset_from_buffers("cart-v0", list(episodes or [EPISODE]), env=gym.make("CartPole-v1", **kwargs))


def edit_metadata(root, edit):
    file = root / "cart-v0" / "data" / "metadata.json"
    metadata = json.loads(file.read_text())
    edit(metadata)
    file.write_text(json.dumps(metadata))


def test_episodes_and_the_env_come_back():
    cartpole_dataset(EPISODE, EPISODE, sutton_barto_reward=True, max_episode_steps=2, render_mode="rgb_array")
    dataset = read_dataset("cart-v0")
    assert (len(dataset), dataset.env_id, dataset.action_space) == (2, "CartPole-v1", spaces.Discrete(2))
    assert dataset.env_kwargs == {"sutton_barto_reward": True, "max_episode_steps": 2}
    _, episode = dataset.episodes()
    np.testing.assert_equal(episode.obs, {"": EPISODE.observations})
    assert (episode.actions.tolist(), episode.rewards.tolist(), episode.action_mask) == ([1, 0], [1, 2], None)
    assert (episode.terminated.tolist(), episode.truncated.tolist()) == ([False, True], [False, False])


def test_nested_spaces_text_and_jpeg_frames_take_the_engines_layout():
    frame, pair = (
        spaces.Box(0, 255, (32, 32, 3), np.uint8),
        spaces.Tuple([spaces.Box(0, 9, (1,), np.float64), spaces.Text(2)]),
    )
    observations = {"frame": np.full((3, 32, 32, 3), 255, np.uint8), "pair": (np.ones((3, 1)), ["a", "bc", "d"])}
    minari.create_dataset_from_buffers(
        "deep/nested-v3",
        [replace(EPISODE, observations=observations, infos={"action_mask": np.array([[0, 1], [1, 1], [1, 0]])})],
        observation_space=spaces.Dict(pair=pair, frame=frame),
        action_space=spaces.Discrete(2),
    )
    dataset = read_dataset("deep/nested-v3")
    (episode,) = dataset.episodes()
    assert list(episode.obs) == ["frame", "pair/0", "pair/1"] and dataset.env_id is None
    assert episode.obs["frame"].dtype == np.uint8 and (episode.obs["frame"] == 255).all()
    assert episode.obs["pair/0"].dtype == np.float32 and episode.obs["pair/1"].tobytes() == b"a\0bcd\0"
    assert episode.action_mask.tolist() == [[False, True], [True, True]]


def test_no_module_that_a_dataset_names_is_imported_or_passed_on(root, monkeypatch):
    (root / "named_by_dataset.py").write_text("")
    monkeypatch.syspath_prepend(root)
    cartpole_dataset()

    def name_it(env_id):
        spec = {"id": env_id, "entry_point": "named_by_dataset:Env", "kwargs": {"batched": "named_by_dataset:Env"}}
        edit_metadata(root, lambda metadata: metadata.update(env_spec=json.dumps(spec)))
        return read_dataset("cart-v0")

    assert name_it("named_by_dataset:Env-v0").env_id is None
    dataset = name_it("rollhouse/CartPole-v1")
    assert dataset.env_kwargs == {} and len(list(dataset.episodes())) == 1
    edit_metadata(root, lambda metadata: metadata.pop("action_space"))
    with pytest.raises(InputError, match="does not store its spaces"):
        read_dataset("cart-v0")
    assert "named_by_dataset" not in sys.modules


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": np.array([1, 2])}, "actions outside Discrete"),
        ({"rewards": [1.0, np.nan]}, "rewards hold NaN"),
        ({"observations": EPISODE.observations + np.inf}, "observations hold NaN or infinity"),
        ({"observations": EPISODE.observations[:2]}, r"should have \(3, 4\)"),
    ],
)
def test_a_bad_episode_is_named(change, message):
    cartpole_dataset(EPISODE, replace(EPISODE, **change))
    with pytest.raises(InputError, match=f"episode 1 in the dataset 'cart-v0'.*{message}"):
        list(read_dataset("cart-v0").episodes())


@pytest.mark.parametrize("name", ["metadata.json", "main_data.hdf5"])
def test_a_damaged_file_is_an_input_error(root, name):
    cartpole_dataset()
    file = root / "cart-v0" / "data" / name
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match=r"cannot read .* in the dataset 'cart-v0'"):
        list(read_dataset("cart-v0").episodes())


def test_a_later_format_is_refused(root):
    cartpole_dataset()
    edit_metadata(root, lambda metadata: metadata.update(rollhouse={"version": 2}))
    with pytest.raises(InputError, match="needs a newer rollhouse"):
        read_dataset("cart-v0")


@pytest.mark.parametrize(
    ("dataset_id", "message"),
    [("absent-v0", "there is no dataset"), ("no-version", "not a dataset id"), ("../up-v0", "not a dataset id")],
)
def test_bad_ids_are_named(dataset_id, message):
    with pytest.raises(InputError, match=message):
        read_dataset(dataset_id)

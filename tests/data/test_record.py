"""`rollhouse record`, and the writer behind it."""

import os
import subprocess
import sys

import gymnasium as gym
import minari
import numpy as np
import pytest
from toy_envs import ORDERS, Corridor

import rollhouse
from rollhouse.agents.policies.scripted import RandomPolicy
from rollhouse.cli import main
from rollhouse.data import read_dataset, writer
from rollhouse.data.writer import new_dataset
from rollhouse.engine.text import decode_text
from rollhouse.envs.export import to_gymnasium
from rollhouse.errors import InputError
from rollhouse.training.evaluator import run_episodes
from rollhouse.training.recorder import Recorder

CARTPOLE = ["--env", "rollhouse/CartPole-v1"]


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


def record(source, *flags, dataset="mine/walks-v0", episodes=5):
    return main(["record", source, "--out", dataset, "--episodes", str(episodes), "--device", "cpu", *flags])


def leftovers(root):
    return [path for path in root.rglob("*") if path.suffix != ".lock"]


def at(values, time):
    if isinstance(values, dict):
        return {key: at(part, time) for key, part in values.items()}
    return tuple(at(part, time) for part in values) if isinstance(values, tuple) else values[time]


def assert_replays_exactly(dataset, env, info_keys=()):
    """The stored seed, options and actions give, in `env`, all else that Minari loads."""
    for episode, stored in zip(dataset, dataset.storage.get_episode_metadata(range(len(dataset))), strict=True):
        obs, info = env.reset(seed=stored["seed"], options=stored.get("options"))
        for time in range(len(episode) + 1):
            np.testing.assert_equal(at(episode.observations, time), obs)
            np.testing.assert_equal([episode.infos[key][time] for key in info_keys], [info[key] for key in info_keys])
            if time < len(episode):
                obs, reward, terminated, truncated, info = env.step(episode.actions[time])
                assert episode.rewards[time] == np.float32(reward)
                assert (episode.terminations[time], episode.truncations[time]) == (
                    terminated,
                    truncated and not terminated,
                )
        assert terminated or truncated


def test_frames_text_masks_costs_and_success_are_kept_exactly(capsys):
    assert record("random", "--env", "toy_envs:Corridor", episodes=12) == 0
    assert "wrote 12 episodes" in capsys.readouterr().out
    stored = minari.load_dataset("mine/walks-v0")
    assert list(minari.list_local_datasets()) == ["mine/walks-v0"] and minari.namespace.list_local_namespaces() == [
        "mine"
    ]
    assert_replays_exactly(stored, to_gymnasium(Corridor()), ("cost", "success", "action_mask", "task"))

    dataset = read_dataset("mine/walks-v0")
    assert dataset.observation_space == Corridor().observation_space and dataset.env_id is None
    for index, (episode, theirs) in enumerate(zip(dataset.episodes(), stored, strict=True)):
        assert episode.obs["order"].shape[1] == 32 and decode_text(episode.obs["order"][-1]) == ORDERS[index % 3]
        assert np.array_equal(episode.obs["rgb"], theirs.observations["rgb"])
        assert episode.action_mask[np.arange(len(theirs)), episode.actions].all()


@pytest.mark.parametrize(
    ("source", "env_id", "kwargs", "lengths"),
    [
        ("expert", "rollhouse/Pendulum-v1", '{"g": 5, "max_episode_steps": 9}', {9}),
        ("random", "Blackjack-v1", '{"natural": true, "workers": 0}', None),
        ("expert", "LangRearrange-v0", '{"split": "validation", "resolution": 32}', None),
    ],
)
def test_minari_recovers_an_env_that_replays_the_episodes(source, env_id, kwargs, lengths):
    assert record(source, "--env", env_id, "--env-kwargs", kwargs) == 0
    stored = minari.load_dataset("mine/walks-v0")
    assert_replays_exactly(stored, stored.recover_environment())
    assert read_dataset("mine/walks-v0").env_id == env_id
    assert lengths in (None, {len(episode) for episode in stored})


def test_the_dataset_depends_on_neither_the_batch_nor_the_flushes(monkeypatch):
    for count, flush_bytes in [(1, 2**30), (4, 1)]:
        monkeypatch.setattr(writer, "_FLUSH_BYTES", flush_bytes)
        env = Corridor(count)
        with new_dataset(f"walks-v{count}", env, "Corridor", {}, "random") as opened:
            run_episodes(env, RandomPolicy(env), 9, callbacks=[Recorder(opened)])
    narrow, wide = ([vars(episode) for episode in read_dataset(f"walks-v{count}").episodes()] for count in (1, 4))
    assert len(narrow) == 9
    np.testing.assert_equal(wide, narrow)


def test_bc_learns_from_a_recording_and_its_run_can_be_recorded(tmp_path):
    assert record("expert", *CARTPOLE, "--env-kwargs", '{"max_episode_steps": 100}', episodes=20) == 0
    settings = {"steps": 20_000, "eval_episodes": 0, "device": "cpu", "progress": False}
    rollhouse.train("bc", "rollhouse/CartPole-v1", dataset="mine/walks-v0", out=tmp_path / "run", **settings)
    assert record(str(tmp_path / "run"), dataset="clone-v0") == 0
    assert minari.load_dataset("clone-v0").total_steps > 5 * 100


def test_an_existing_dataset_is_never_overwritten(root, capsys):
    assert record("random", *CARTPOLE) == 0
    before = {path: path.read_bytes() for path in leftovers(root) if path.is_file()}
    assert record("expert", *CARTPOLE) == 2 and "already exists" in capsys.readouterr().err
    assert record("expert", *CARTPOLE, dataset="mine/walks-v0/inner-v0") == 2
    assert {path: path.read_bytes() for path in leftovers(root) if path.is_file()} == before


def test_two_writers_cannot_share_an_id():
    env = Corridor()
    with new_dataset("walks-v0", env, "Corridor", {}, "random") as first:
        with pytest.raises(InputError, match="another process"), new_dataset("walks-v0", env, "Corridor", {}, "other"):
            pass
        run_episodes(env, RandomPolicy(env), 2, callbacks=[Recorder(first)])
    assert len(read_dataset("walks-v0")) == 2


def test_ctrl_c_leaves_nothing(root, monkeypatch):
    def interrupt(self, episode, finished=Recorder.finished):
        finished(self, episode)
        if episode.index == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(writer, "_FLUSH_BYTES", 1)
    monkeypatch.setattr(Recorder, "finished", interrupt)
    assert record("random", *CARTPOLE) == 130 and leftovers(root) == []


@pytest.mark.parametrize(
    ("accident", "status", "message"),
    [
        ("import os, rollhouse.data.writer as w; w._publish = lambda *_: os.kill(os.getpid(), 9)", -9, ""),
        ("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (200_000, 200_000))", 1, "cannot write the dataset"),
    ],
    ids=["killed", "no room"],
)
def test_a_failed_recording_is_no_dataset_and_does_not_block_the_next(root, accident, status, message):
    arguments = ["record", "random", "--out", "mine/walks-v0", "--episodes", "40", "--env", "toy_envs:Corridor"]
    script = f"{accident}\nfrom rollhouse.cli import main\nraise SystemExit(main({arguments}))"
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | paths)
    assert result.returncode == status and message in result.stderr and "Traceback" not in result.stderr, result.stderr
    assert minari.list_local_datasets() == {}
    assert record("random", *CARTPOLE) == 0 and len(read_dataset("mine/walks-v0")) == 5
    assert not [path for path in leftovers(root) if ".partial" in path.name]


def test_what_minari_cannot_hold_is_refused_before_recording(root, capsys):
    assert record("random", "--env", "toy_envs:Relay") == 2 and "has a team" in capsys.readouterr().err
    env = Corridor()
    env.observation_space = gym.spaces.Dict({"a/b": env.action_space})
    with (
        pytest.raises(InputError, match="cannot store the observation key 'a/b'"),
        new_dataset("a-v0", env, "", {}, ""),
    ):
        pass
    assert leftovers(root) == []


def test_a_huge_task_set_is_not_recorded_by_default(capsys):
    arguments = ["expert", "--env", "LangRearrange-v0", "--env-kwargs", '{"rgb": false}', "--out", "tests/huge-v0"]
    assert main(["record", *arguments]) == 2
    assert "all 150,000 tasks" in capsys.readouterr().err

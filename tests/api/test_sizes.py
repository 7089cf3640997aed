import gymnasium as gym
import pytest
import torch
from quick_runs import arguments

import rollhouse
from rollhouse.cli import main
from rollhouse.engine import memory
from rollhouse.errors import InputError
from rollhouse.runs.checkpoints import Checkpoint, Checkpoints


@pytest.mark.parametrize(
    ("case", "sizes", "message"),
    [
        ("ppo", {"num_envs": 10**9}, "num_envs 1,000,000,000 and rollout_steps 4 would take at least 384.0 GB"),
        ("ppo", {"num_envs": 10**9, "env": "CartPole-v1"}, "num_envs 1,000,000,000"),
        ("ppo", {"rollout_steps": 10**30}, "would take at least 1e23 GB"),
        ("ppo", {"rollout_steps": 10**5, "env": "LangRearrange-v0", "env_kwargs": {}, "vision": ""}, "rollout_steps"),
        ("ppo", {"hidden_sizes": [20_000, 20_000]}, "hidden_sizes [20000, 20000] would take at least 8.0 GB"),
        ("ppo", {"hidden_sizes": [10**15]}, "not enough memory for a network"),
        ("ppo", {"hidden_sizes": [10**30]}, "not enough memory for a network"),
        ("ppo", {"recurrent": True, "memory_size": 20_000}, "would take at least"),
        ("hasac", {"hidden_sizes": [20_000, 20_000]}, "would take at least"),
        ("hasac", {"minibatch_size": 10**9}, "minibatch_size of 1,000,000,000"),
    ],
    ids=str,
)
def test_a_huge_size_is_refused_before_a_run_is_made(case, sizes, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda _: 4 * 10**9)
    assert main(["train", *arguments(case, tmp_path / "run", **sizes)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_the_free_memory_is_the_machines():
    memory.require_memory(memory.SMALL + 1, "a little")
    with pytest.raises(InputError, match=r"a lot would take at least 1,000,000.0 GB, and cpu has [\d,.]+ GB free"):
        memory.require_memory(10**15, "a lot")


def test_a_checkpoint_allocates_no_copy_of_a_replay(tmp_path):
    replay, store = torch.rand(2**20, 4), Checkpoints(tmp_path)
    with torch.profiler.profile(profile_memory=True) as profile:
        store.write("step", Checkpoint(1, 0.0, None, {}, {}, [{"agent.replay.fields.obs": replay[:-1]}]))
        (state,) = store.read("step", with_states=True).states
    copied = [event.name for event in profile.events() if event.self_cpu_memory_usage > replay.nbytes / 2]
    assert [name for name in copied if name.startswith("aten::")] == []
    assert state["agent.replay.fields.obs"].equal(replay[:-1])


def test_a_batch_of_envs_is_judged_by_a_small_one(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda _: 4 * 10**9)

    def build(count):
        return rollhouse.make("rollhouse/CartPole-v1", count, "cpu")

    memory.require_room_for_envs(build, 10**6, memory.HOST)
    with pytest.raises(InputError, match="100,000,000 envs would take at least"):
        memory.require_room_for_envs(build, 10**8, memory.HOST)


def test_a_huge_vector_env_or_evaluation_is_refused(capsys):
    with pytest.raises(InputError, match="1,000,000,000,000 envs would take"):
        gym.make_vec("rollhouse/CartPole-v1", 10**12)
    assert main(["eval", "random", "--env", "rollhouse/CartPole-v1", "--episodes", str(10**12)]) == 2
    assert "1,000,000,000,000 episodes would take" in capsys.readouterr().err

import pytest
import torch
from known_envs import Counter

from rollhouse.engine.replay import ReplayBuffer
from rollhouse.errors import InputError

CPU = torch.device("cpu")


def counted_replay(steps=20):
    env, buffer = Counter(2), ReplayBuffer(8, CPU)
    obs = env.reset().obs
    for time in range(steps):
        step = env.step(torch.zeros(2, dtype=torch.int64))
        fields = {"obs": obs, "next": step.next_obs, "first": obs[:, 0] == 0, "time": torch.tensor([time, 100 + time])}
        buffer.add({name: values.unsqueeze(0) for name, values in fields.items()})
        obs = step.obs
    return buffer


def test_replay_gives_true_successors_at_truncations_and_at_the_write_head():
    batch = counted_replay().sample(torch.tensor(0), 500)
    assert batch["next"].equal(batch["obs"] + 1)
    assert set(batch["time"].flatten().tolist()) == {*range(12, 20), *range(112, 120)}


@pytest.mark.parametrize("steps", [6, 20])
def test_replayed_sequences_are_consecutive_and_begin_where_asked(steps):
    batch = counted_replay(steps).sample(torch.tensor(0), 200, length=4, starts="first")
    assert (batch["time"].diff(dim=0) == 1).all() and batch["first"][0].all()
    assert set((batch["time"][0] % 100).tolist()) == ({0} if steps == 6 else {12, 15})


@pytest.mark.parametrize("steps", [5, 20])
def test_a_restored_replay_samples_the_same(steps):
    buffer, restored = counted_replay(steps), counted_replay(3)
    restored.load_state_dict(buffer.state_dict())
    torch.testing.assert_close(restored.sample(torch.tensor(1), 50, 2), buffer.sample(torch.tensor(1), 50, 2))
    with pytest.raises(InputError, match="cannot sample 9"):
        restored.sample(torch.tensor(1), 1, 9)


def test_cells_are_drawn_by_priority_and_can_be_rewritten():
    replay = ReplayBuffer(4, torch.device("cpu"))
    replay.add({"name": torch.arange(4).view(2, 2), "priority": torch.tensor([[0.1, 0.0], [0.3, 0.6]])})
    cells = replay.draw(torch.tensor(0), 10_000, weights="priority")
    shares = replay.read(cells, ["name"])["name"].flatten().bincount() / 10_000
    assert shares.tolist() == pytest.approx([0.1, 0, 0.3, 0.6], abs=0.015)
    replay.write(torch.tensor([3, 0, 3]), {"name": torch.tensor([7, 8, 9])})
    assert replay.fields["name"][:2].tolist() == [[8, 1], [2, 7]]


def test_a_replay_that_would_not_fit_is_shortened_with_a_warning():
    replay = ReplayBuffer(10**12, torch.device("cpu"), most_bytes=100)
    with pytest.warns(UserWarning, match="room for only 24 steps"):
        replay.add({"value": torch.arange(40.0).view(20, 2)})
    assert replay.sample(torch.tensor(0), 100)["value"].min() == 16

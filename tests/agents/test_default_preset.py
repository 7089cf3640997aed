import pytest

from rollhouse.api.config import configure

SPREAD = {"env": "rollhouse/Spread-v0"}


@pytest.mark.parametrize(
    ("given", "has_gpu", "num_envs"),
    [
        (SPREAD, True, 4096),
        (SPREAD | {"rehearse": True, "seed": 3, "wrap": ()}, False, 4096),
        (SPREAD, False, 64),
        (SPREAD | {"device": "cpu"}, True, 64),
        (SPREAD | {"steps": 100_000}, True, 64),
        ({"env": "rollhouse/CartPole-v1"}, True, 64),
    ],
)
def test_only_a_run_on_cuda_that_was_seen_to_learn_as_well_takes_the_large_batch(given, has_gpu, num_envs, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    assert configure("ppo", given).num_envs == num_envs

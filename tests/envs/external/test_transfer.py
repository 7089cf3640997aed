import pytest
import torch
from steps import snapshot

import rollhouse
from rollhouse.envs.external import batch
from rollhouse.envs.external.transfer import Transfer

ENVS = {"quirky_envs:Late": (2,), "pettingzoo:outside_envs": (2, 4)}


def history(name, device, workers=0):
    with rollhouse.make(name, 2, device, workers=workers) as env:
        steps = [snapshot(env.reset())]
        for index in range(8):
            active = torch.tensor([True, index != 2], device=device)
            steps.append(snapshot(env.step(torch.ones(ENVS[name], dtype=torch.int64, device=device), active)))
    return steps


@pytest.mark.parametrize("name", ENVS)
def test_a_step_that_is_packed_into_one_copy_is_the_same(name, monkeypatch):
    direct, sizes, upload = history(name, "cpu"), [], Transfer.upload
    monkeypatch.setattr(batch, "_is_remote", lambda device: True)
    monkeypatch.setattr(Transfer, "upload", lambda self, size: (sizes.append(size), upload(self, size)))
    torch.testing.assert_close(history(name, "cpu"), direct, rtol=0, atol=0)
    assert len(sizes) == len(direct) and sizes[0] < sizes[1]  # a reset has no final views to send


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ENVS)
def test_steps_on_the_gpu_equal_the_cpus(name, workers):
    torch.testing.assert_close(history(name, "cuda", workers), history(name, "cpu"), rtol=0, atol=0, check_device=False)

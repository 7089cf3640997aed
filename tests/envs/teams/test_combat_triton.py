"""Skirmish's Triton kernel gives the CPU's values in the interpreter and on CUDA, and compiles for an H100."""

import os
import subprocess
import sys

import pytest
import torch

from rollhouse.envs.teams.combat import Combat
from rollhouse.envs.teams.combat_kernels import HostCombat
from rollhouse.envs.teams.units import FIRST_ATTACK, MAPS

pytest.importorskip("triton")


def fight_in_a_corner(name, device, rows=4):
    """Crowded, hurt and beside the border, so that units overlap, shoot and die."""
    from triton_cases import counting_launches

    combat, host = Combat(*MAPS[name], torch.device(device)), HostCombat(*MAPS[name])
    with counting_launches() as launches:
        state = Combat(*MAPS[name], torch.device("cpu")).deploy(torch.rand(rows, 2 * combat.count))
        state["position"] = 0.3 + 4 * torch.rand_like(state["position"])
        state["health"] = 9.0 * torch.randint_like(state["health"], 4)
        living = state["health"].count_nonzero()
        for _ in range(2):
            actions = torch.randint(FIRST_ATTACK + combat.enemies, (rows, combat.allies))
            draws = torch.rand(rows, 2 * combat.count)
            moved = {key: tensor.to(device) for key, tensor in state.items()}
            actual = combat.advance(moved, actions.to(device), draws.to(device))
            expected = host.advance(state, actions, draws)
            torch.testing.assert_close(actual, expected, check_device=False)
            state = expected[0]
    assert 0 < state["health"].count_nonzero() < living
    return launches.call_count


def test_in_the_interpreter():
    paths = os.pathsep.join(sys.path)
    subprocess.run(
        [sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}, check=True
    )


@pytest.mark.parametrize("name", ["3m", pytest.param("5m_vs_6m", marks=pytest.mark.slow)])
def test_it_compiles_for_an_h100(name):
    from h100_kernels import Compiling

    with Compiling() as compiling:
        fight_in_a_corner(name, "cpu")
    (kernel,) = compiling.kernels.values()
    assert "sqrt.rn.f64" in kernel.asm["ptx"] and "f32" not in kernel.asm["ttir"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", MAPS)
def test_on_cuda(name):
    assert fight_in_a_corner(name, "cuda", rows=1000) == 2


if __name__ == "__main__":  # Triton reads TRITON_INTERPRET as it is imported
    assert [fight_in_a_corner(name, "cpu") for name in MAPS] == [2] * len(MAPS)

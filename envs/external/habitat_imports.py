"""Imports habitat-sim and habitat-lab, which no extra can install, and says what is wrong with an installation."""

import os
from ctypes.util import find_library
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np

from rollhouse.errors import MissingExtraError

_SIM = "habitat-sim v0.3.4, built from https://github.com/facebookresearch/habitat-sim"
_LAB = (
    'pip install --no-deps habitat-lab==0.3.320260507 && pip install gym==0.23.0 hydra-core "opencv-python-headless<5"'
)


def import_habitat_sim(user: str) -> ModuleType:
    """habitat-sim, or an error that says what `user` needs."""
    for name in ("HABITAT_SIM_LOG", "MAGNUM_LOG"):  # otherwise they write among our results
        os.environ.setdefault(name, "quiet")
    try:
        habitat_sim = import_module("habitat_sim")
    except Exception as error:  # a build for another NumPy raises all kinds
        raise MissingExtraError(f"{user} needs {_SIM}, and NumPy under 2.4 ({error})") from None
    if not hasattr(habitat_sim.Simulator, "create_sensor"):  # v0.3.4 calls itself 0.3.3
        raise MissingExtraError(f"{user} needs {_SIM}; the installed one is older")
    if np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        raise MissingExtraError(f'habitat-sim needs NumPy under 2.4, not {np.__version__}: pip install "numpy<2.4"')
    return habitat_sim


def import_habitat_lab() -> ModuleType:
    """habitat-lab with its Gym interface, or an error with the commands that install it."""
    import_habitat_sim("habitat-lab")
    try:
        import_module("habitat.gym")
    except Exception as error:  # an earlier release or OpenCV 5 raises ValueError, and a later Gym AttributeError
        raise MissingExtraError(f"habitat-lab can't be imported ({error!r}); run: {_LAB}") from None
    return import_module("habitat")


@cache
def gpu_device_id(index: int | None = None) -> int:
    """Where habitat-sim draws: on CUDA device `index`, by default this rank's. Without one, -1 is EGL's first device.

    habitat-sim ends the process if it finds no such device.
    """
    import torch

    if torch.cuda.is_available() and find_library("EGL_nvidia"):
        return int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count() if index is None else index
    return -1

"""The objects at the size of a slot, and the gripper that holds one."""

from functools import cache, lru_cache

import numpy as np

from rollhouse.envs.rearrange.scene.labels import CLASS_IDS
from rollhouse.envs.rearrange.scene.looks import PLAIN, Looks
from rollhouse.envs.rearrange.scene.mesh import Finish, Floats, Mesh, Paint, ellipsoid, join, rounded_box, tube
from rollhouse.envs.rearrange.scene.models import MODELS

OBJECT_SPAN = 0.29  # the side of the square that holds an object and its shadow, as the camera sees them
OBJECT_PITCH = 46.0  # the camera sees every object from this many degrees above


@lru_cache(maxsize=4 * len(MODELS))
def object_mesh(category: str, looks: Looks = PLAIN, variant: int = 0) -> Mesh:
    """The model in metres, resting on z = 0, centred on the origin."""
    mesh, share = looks.mesh(category, variant), MODELS[category][1]
    x, y, z = mesh.corners.reshape(-1, 3).T
    mesh = mesh.moved(-(x.min() + x.max()) / 2, -(y.min() + y.max()) / 2, -z.min())
    # Rows of slots are closer on screen than columns, so height is the scarcer.
    scale = share * OBJECT_SPAN * min(0.9 / np.ptp(x), 0.78 / np.ptp(_rise(mesh)))
    return mesh.placed(scale=scale).labelled(CLASS_IDS[category])


def centred_in_view(mesh: Mesh) -> Mesh:
    """Slid along the ground until the camera sees it centred on the origin."""
    rise = _rise(mesh)
    return mesh.moved(y=-(rise.min() + rise.max()) / (2 * np.sin(np.radians(OBJECT_PITCH))))


def _rise(mesh: Mesh) -> Floats:
    """How far up the picture each corner is."""
    return mesh.corners @ (0, np.sin(np.radians(OBJECT_PITCH)), np.cos(np.radians(OBJECT_PITCH)))


@cache
def gripper_mesh() -> Mesh:
    """The hand as the camera sees it: a held object rests at the origin, between its fingers."""
    shell, joint = Paint(0xE4E6EA, Finish.GLOSS), Paint(0x33363D, Finish.GLOSS)
    parts = [
        rounded_box((-0.15, -0.2, -0.04), (0.15, 0.13, 0), 0.019, Paint(0x757B86)),
        rounded_box((-0.2, -0.3, -0.05), (0.2, -0.155, 0.02), 0.025, joint),
    ]
    for side in (-1, 1):
        knuckle = (side * 0.19, -0.03, 0.0)
        parts += [
            tube([(side * 0.16, -0.2, 0), knuckle], 0.028, shell),
            ellipsoid(knuckle, 0.031, Paint(0xF08A24, Finish.GLOSS)),
            tube([knuckle, (side * 0.155, 0.14, 0.01)], [0.025, 0.017], shell),
            ellipsoid((side * 0.155, 0.14, 0.01), 0.021, joint),
        ]
    return join(*parts).labelled(CLASS_IDS["robot"])

"""Objects alone, seen from all round, for the diffusion prior to learn from."""

import numpy as np
import torch
from numpy.typing import NDArray

from rollhouse.envs.rearrange.scene.mesh import (
    COLOUR,
    FINISH,
    NORMALS,
    Floats,
    Mesh,
    Paint,
    ellipsoid,
    join,
    lathe,
    rounded_box,
    tube,
)
from rollhouse.envs.rearrange.scene.objects import object_mesh
from rollhouse.envs.rearrange.scene.raster import COVER, DEPTH, Pose, blank, rasterise, shade
from rollhouse.envs.rearrange.world import TRAIN_CATEGORIES
from rollhouse.world_models.diffusion.orbit import DISTANCE, ELEVATIONS, SPREAD, axes_of

VIEWS, _SAMPLES = 6, 2


def in_unit_ball(mesh: Mesh, radius: float = 0.95) -> Mesh:
    """The mesh centred on the origin, and scaled to fit `radius`."""
    points = mesh.corners.reshape(-1, 3)
    centred = mesh.moved(*-(points.min(0) + points.max(0)) / 2)
    return centred.placed(scale=radius / np.linalg.norm(centred.corners, axis=-1).max())


def render_view(mesh: Mesh, azimuth: float, elevation: float, side: int) -> Floats:
    """`[side, side, 5]`: RGB over white from 0 to 1, the cover, and the depth."""
    axes = axes_of(*torch.tensor([azimuth, elevation], dtype=torch.float64)).numpy()
    pose = Pose(-DISTANCE * axes[2], axes, SPREAD)
    picture = shade(mesh, pose, rasterise(mesh, pose, blank(_SAMPLES * side)), _SAMPLES)
    picture[..., :COVER] = picture[..., :COVER] / 255 + 1 - picture[..., COVER, None]
    return picture[..., : DEPTH + 1]


def object_views(count: int, side: int, seed: int) -> tuple[NDArray[np.uint8], Floats]:
    """Of `count` random objects: `[count, VIEWS, side, side, 3]`, and each view's azimuth and elevation."""
    rng = np.random.default_rng(seed)
    angles = rng.uniform((0, ELEVATIONS[0]), (360, ELEVATIONS[1]), (count, VIEWS, 2)).astype(np.float32)
    views = np.empty((count, VIEWS, side, side, 3), np.uint8)
    for own, places in zip(views, angles, strict=True):
        mesh = random_object(rng)
        own[:] = [
            np.rint(255 * render_view(mesh, turn, up, side)[..., :COVER].clip(0, 1)) for turn, up in places.tolist()
        ]
    return views, angles


def random_object(rng: np.random.Generator) -> Mesh:
    """A training category's model or a few solids, stretched and repainted. No held-out category is drawn."""
    if rng.random() < 0.6:
        mesh = object_mesh(TRAIN_CATEGORIES[rng.integers(len(TRAIN_CATEGORIES))])
    else:
        mesh = join(*(_solid(rng, part) for part in range(rng.integers(1, 4))))
    triangles, stretch = mesh.triangles.copy(), np.tile(np.exp(rng.uniform(-0.25, 0.25, 2))[[0, 0, 1]], 3)
    triangles[:, :NORMALS] *= stretch
    triangles[:, NORMALS:COLOUR] /= stretch
    paints, paint_of = np.unique(triangles[:, COLOUR:FINISH] @ (2**16, 2**8, 1), return_inverse=True)
    repainted = rng.uniform(20, 235, (len(paints), 3))[paint_of]
    triangles[:, COLOUR:FINISH] += rng.choice([0.1, 0.5, 1.0]) * (repainted - triangles[:, COLOUR:FINISH])
    return in_unit_ball(Mesh(triangles).turned(rng.uniform(0, 360)), rng.uniform(0.85, 1.0))


def _solid(rng: np.random.Generator, part: int) -> Mesh:
    paint, kind = Paint(int(rng.integers(2**24))), rng.integers(4)
    x, y, z = rng.uniform(0.1, 0.4 if part else 0.7, 3)
    if kind == 0:
        solid = ellipsoid((0, 0, 0), (x, y, z), paint)
    elif kind == 1:
        solid = rounded_box((-x, -y, -z), (x, y, z), 0.03, paint)
    elif kind == 2:
        solid = lathe([(0, -z), (x, -z), ((x + y) * rng.uniform(0.4, 0.6), 0), (y, z), (0, z)], paint)
    else:
        solid = tube([(-0.7, 0, 0), (0, 0, z - 0.1), (0.7, 0, 0)], 0.06 + x / 4, paint)
    return solid.turned(90 * int(rng.integers(2))).moved(*rng.uniform(-0.4, 0.4, 3) * bool(part))

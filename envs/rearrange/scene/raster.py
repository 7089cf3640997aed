"""A small software renderer for meshes. It draws what is cached, so it is off the path of a step."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollhouse.engine.jit import njit
from rollhouse.envs.rearrange.scene.mesh import (
    COLOUR,
    FINISH,
    IMAGE,
    LABEL,
    NORMALS,
    Finish,
    Floats,
    Mesh,
    rotation_about,
)

# Channels of what `rasterise` fills, before two barycentric weights; and of what `shade` returns, after RGB.
DISTANCE, TRIANGLE = 0, 1
COVER, DEPTH, CLASS = 3, 4, 5

_NEAR, _FAR = 0.02, 1e6
_LIGHT = (-0.38, -0.42, 0.824)
_NOISE_SIZE = 64
_NOISE = np.frombuffer(hashlib.shake_128(b"noise").digest(_NOISE_SIZE**2), np.int8).reshape(_NOISE_SIZE, -1) / 128


class Pose(NamedTuple):
    """A pinhole camera with a square frame."""

    eye: Floats
    axes: Floats  # rows: right, down, forward
    spread: float  # the tangent of half the field of view

    @staticmethod
    def aimed(target: ArrayLike, distance: float, pitch: float, spread: float) -> "Pose":
        """Looking along +y at `target`, and `pitch` degrees down."""
        axes = np.array([(1.0, 0, 0), (0, 0, -1), (0, 1, 0)]) @ rotation_about("x", -pitch).T
        return Pose(np.asarray(target) - distance * axes[2], axes, spread)

    def placed(self, rotation: Floats, offset: Floats) -> "Pose":
        return Pose(rotation @ self.eye + offset, self.axes @ rotation.T, self.spread)

    def project(self, points: Floats) -> tuple[Floats, Floats]:
        """Where points fall, as (x, y) from 0 to 1 across the frame, and their depths."""
        local = (points - self.eye) @ self.axes.T
        return 0.5 + local[..., :2] / (2 * self.spread * np.maximum(local[..., 2:], _NEAR)), local[..., 2]


class Occlusion(NamedTuple):
    """A blurred height map of a square about the origin, for ambient occlusion: what lies below it is darkened."""

    heights: Floats
    half_side: float


NO_OCCLUSION = Occlusion(np.full((2, 2), -_FAR), 1.0)


class Atlas(NamedTuple):
    """A room's texture images."""

    images: NDArray[np.uint8]  # [count, side, side, 3], where the side is a power of two
    aspects: Floats  # each one's true width over its height. Tiled, it is a metre high.


NO_IMAGES = Atlas(np.zeros((0, 1, 1, 3), np.uint8), np.zeros(0))


def blank(size: int) -> NDArray[np.float32]:
    """`[size, size, 4]`: an empty depth buffer of distance, triangle and two barycentric weights."""
    hits = np.zeros((size, size, 4), np.float32)
    hits[..., DISTANCE], hits[..., TRIANGLE] = _FAR, -1
    return hits


def rasterise(mesh: Mesh, pose: Pose, hits: NDArray[np.float32], rows: range | None = None) -> NDArray[np.float32]:
    """Draw the mesh, or some of its triangles, into `hits`, keeping the nearest surface at each sample."""
    rows = range(len(mesh.triangles)) if rows is None else rows
    _rasterise(mesh.triangles, rows.start, rows.stop, *pose, hits)
    return hits


def shade(
    mesh: Mesh,
    pose: Pose,
    hits: NDArray[np.float32],
    samples: int = 1,
    occlusion: Occlusion = NO_OCCLUSION,
    atlas: Atlas = NO_IMAGES,
) -> NDArray[np.float32]:
    """`[side, side, 6]`, a pixel for each `samples`² hits: premultiplied RGB, coverage, and the nearest hit's depth and
    class.
    """
    picture = np.zeros((len(hits) // samples, len(hits) // samples, 6), np.float32)
    _shade(mesh.triangles, *pose, hits, samples, *occlusion, *atlas, _NOISE, picture)
    return picture


def blurred(pictures: Floats, sigma: float) -> Floats:
    """A Gaussian blur over the last two axes, which are equally long; `sigma` is a share of that length."""
    steps = np.linspace(0, 1, pictures.shape[-1], dtype=pictures.dtype)
    weights = np.exp(-0.5 * np.minimum(((steps[:, None] - steps) / sigma) ** 2, 40))
    weights /= weights.sum(1, keepdims=True)
    return weights @ pictures @ weights.T


@njit(error_model="numpy")
def _dot(a: tuple[float, ...], b: tuple[float, ...]) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@njit(error_model="numpy")
def _cross(a: tuple[float, ...], b: tuple[float, ...], scale: float) -> tuple[float, float, float]:
    return (a[1] * b[2] - a[2] * b[1]) * scale, (a[2] * b[0] - a[0] * b[2]) * scale, (a[0] * b[1] - a[1] * b[0]) * scale


@njit(error_model="numpy")
def _corners(triangles: Floats, row: int, eye: Floats) -> tuple[tuple[float, float, float], ...]:
    """As seen from the eye."""
    t, x, y, z = triangles[row], eye[0], eye[1], eye[2]
    return (t[0] - x, t[1] - y, t[2] - z), (t[3] - x, t[4] - y, t[5] - z), (t[6] - x, t[7] - y, t[8] - z)


@njit(error_model="numpy")
def _on_screen(point: tuple[float, ...], axes: Floats, spread: float, size: int) -> tuple[float, float, float]:
    """Homogeneous coordinates in which sample centres are whole numbers."""
    x = point[0] * axes[0, 0] + point[1] * axes[0, 1] + point[2] * axes[0, 2]
    y = point[0] * axes[1, 0] + point[1] * axes[1, 1] + point[2] * axes[1, 2]
    z = point[0] * axes[2, 0] + point[1] * axes[2, 1] + point[2] * axes[2, 2]
    return (x * size / spread + z * (size - 1)) / 2, (y * size / spread + z * (size - 1)) / 2, z


@njit(error_model="numpy")
def _rasterise(
    triangles: Floats, start: int, stop: int, eye: Floats, axes: Floats, spread: float, hits: Floats
) -> None:
    # Edge functions in homogeneous coordinates need no clipping against the near plane.
    size = len(hits)
    for row in range(start, stop):
        a, b, c = _corners(triangles, row, eye)
        face = _cross((b[0] - a[0], b[1] - a[1], b[2] - a[2]), (c[0] - a[0], c[1] - a[1], c[2] - a[2]), 1.0)
        outward = 0.0
        for column in range(9):
            outward += face[column % 3] * triangles[row, NORMALS + column]
        if outward * _dot(face, a) >= 0:
            continue
        a, b, c = (
            _on_screen(a, axes, spread, size),
            _on_screen(b, axes, spread, size),
            _on_screen(c, axes, spread, size),
        )
        if max(a[2], b[2], c[2]) < _NEAR or max(a[0], b[0], c[0]) < 0:
            continue
        if min(a[0] - size * a[2], b[0] - size * b[2], c[0] - size * c[2]) > 0:
            continue
        top, bottom = 0.0, size - 1.0
        if min(a[2], b[2], c[2]) > _NEAR:
            top = max(top, min(a[1] / a[2], b[1] / b[2], c[1] / c[2]))
            bottom = min(bottom, max(a[1] / a[2], b[1] / b[2], c[1] / c[2]))
        scale = 1 / _dot(a, _cross(b, c, 1.0))
        edges = _cross(b, c, scale), _cross(c, a, scale), _cross(a, b, scale)
        for y in range(math.ceil(top), math.floor(bottom) + 1):
            left, right = 0.0, size - 1.0
            for edge in edges:
                level = edge[1] * y + edge[2]
                if edge[0] > 0:
                    left = max(left, -level / edge[0] - 1e-6)
                elif edge[0] < 0:
                    right = min(right, -level / edge[0] + 1e-6)
                elif level < 0:
                    right = -1.0
            if left > right:
                continue
            for x in range(math.ceil(left), math.floor(right) + 1):
                ray = float(x), float(y), 1.0
                second, third = _dot(edges[1], ray), _dot(edges[2], ray)
                distance = 1 / (_dot(edges[0], ray) + second + third)
                if _NEAR < distance < hits[y, x, DISTANCE]:
                    hits[y, x, DISTANCE], hits[y, x, TRIANGLE] = distance, row
                    hits[y, x, 2], hits[y, x, 3] = second * distance, third * distance


@njit(error_model="numpy")
def _lookup(table: Floats | NDArray[np.uint8], u: float, v: float) -> float:
    """Bilinear, in a table that repeats, and whose side is a power of two."""
    column, row, last = math.floor(u), math.floor(v), len(table) - 1
    u, v = u - column, v - row
    upper = table[row & last, column & last] * (1 - u) + table[row & last, (column + 1) & last] * u
    lower = table[(row + 1) & last, column & last] * (1 - u) + table[(row + 1) & last, (column + 1) & last] * u
    return upper * (1 - v) + lower * v


@njit(error_model="numpy")
def _pattern(finish: int, u: float, v: float, noise: Floats) -> float:
    """The factor on a paint's colour at a point of a surface."""
    if finish == Finish.WOOD:
        return 1 + 0.13 * _lookup(noise, u * 4, v * 70)
    if finish == Finish.FABRIC:
        return 1 + 0.07 * _lookup(noise, u * 110, v * 110)
    if finish == Finish.STONE:
        return 1 + 0.035 * (_lookup(noise, u * 9, v * 9) + _lookup(noise, u * 70, v * 70))
    if finish == Finish.SPECKLED:
        return 1 + 0.25 * _lookup(noise, u * 120, v * 120)
    if finish == Finish.STRIPES:
        return 0.92 if math.floor(u * 9) & 1 else 1.02
    length, width, stagger = 0.28, 0.28, 0.0
    if finish == Finish.PLANKS:
        length, width, stagger = 1.1, 0.15, 0.37
    elif finish == Finish.BRICKS:
        length, width, stagger = 0.22, 0.09, 0.5
    row = math.floor(v / width)
    along = u / length + row * stagger
    column = math.floor(along)
    if (along - column) * length < 0.009 or v - row * width < 0.009:
        return 0.76
    grain = 0.06 * _lookup(noise, u * 4, v * 70) if finish == Finish.PLANKS else 0.0
    return 1 + grain + 0.06 * noise[row % _NOISE_SIZE, column % _NOISE_SIZE]


@njit(error_model="numpy", fastmath=True)
def _shade(
    triangles: Floats,
    eye: Floats,
    axes: Floats,
    spread: float,
    hits: Floats,
    samples: int,
    heights: Floats,
    half_side: float,
    images: NDArray[np.uint8],
    aspects: Floats,
    noise: Floats,
    picture: Floats,
) -> None:
    share, cells = 1 / samples**2, len(heights) / (2 * half_side)
    for y in range(len(hits)):
        line, down = y // samples, ((2 * y + 1) / len(hits) - 1) * spread
        for x in range(len(hits)):
            row, distance = int(hits[y, x, TRIANGLE]), hits[y, x, DISTANCE]
            if row < 0:
                continue
            pixel, right = x // samples, ((2 * x + 1) / len(hits) - 1) * spread
            ray = (
                axes[0, 0] * right + axes[1, 0] * down + axes[2, 0],
                axes[0, 1] * right + axes[1, 1] * down + axes[2, 1],
                axes[0, 2] * right + axes[1, 2] * down + axes[2, 2],
            )
            east, north, up = eye[0] + ray[0] * distance, eye[1] + ray[1] * distance, eye[2] + ray[2] * distance
            weights = 1.0 - hits[y, x, 2] - hits[y, x, 3], np.float64(hits[y, x, 2]), np.float64(hits[y, x, 3])
            nx = ny = nz = 0.0
            for corner in range(3):
                nx += weights[corner] * triangles[row, NORMALS + 3 * corner]
                ny += weights[corner] * triangles[row, NORMALS + 3 * corner + 1]
                nz += weights[corner] * triangles[row, NORMALS + 3 * corner + 2]
            unit = 1 / math.sqrt(nx * nx + ny * ny + nz * nz + 1e-12)
            normal = nx * unit, ny * unit, nz * unit

            finish, light, glint = int(triangles[row, FINISH]), 1.0, 0.0
            if finish != Finish.GLOW:
                nearness = 1 / math.sqrt(_dot(ray, ray))
                facing, sun = -_dot(normal, ray) * nearness, _dot(normal, _LIGHT)
                light = 0.52 + 0.08 * normal[2] + 0.27 * facing + 0.24 * max(sun, 0.0)
                # The occlusion is read a little off the surface, so that nothing shadows itself.
                u, v = half_side + east + 0.1 * normal[0], half_side - north - 0.1 * normal[1]
                if up < 1.3:
                    light *= 1 - min(0.4, 0.75 * max(0.0, _lookup(heights, u * cells - 0.5, v * cells - 0.5) - up))
                if finish == Finish.GLOSS or finish == Finish.METAL:
                    mirrored = max(0.0, 2 * facing * sun + _dot(ray, _LIGHT) * nearness)
                    glint = 70 * mirrored**24 if finish == Finish.GLOSS else 45 * mirrored**4 - 10
            image, half, u, v = (finish - IMAGE) // 3, (finish - IMAGE) % 3, 0.0, 0.0
            if finish >= Finish.WOOD:
                level = abs(normal[2]) > 0.7
                u = east if level or abs(normal[1]) > abs(normal[0]) else north
                v = north if level else up
                if image < 0:
                    light *= _pattern(finish, u, v, noise)
                elif half == 0:
                    u, v = u / aspects[image], -v
                else:
                    u, v = (weights[1], weights[2]) if half == 1 else (1 - weights[1], 1 - weights[2])

            for channel in range(3):
                colour = triangles[row, COLOUR + channel] * light + glint
                if image >= 0:
                    side = images.shape[1] - (half > 0)  # a sheet must not wrap round at its far edges
                    colour *= _lookup(images[image, :, :, channel], u * side, v * side) / 255
                picture[line, pixel, channel] += share * min(255.0, max(0.0, colour))
            if picture[line, pixel, COVER] == 0 or distance < picture[line, pixel, DEPTH]:
                picture[line, pixel, DEPTH], picture[line, pixel, CLASS] = distance, triangles[row, LABEL]
            picture[line, pixel, COVER] += share

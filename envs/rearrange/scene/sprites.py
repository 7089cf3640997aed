"""Pictures of every object, with its shadow, and of the gripper, at each size that they appear on screen."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rollhouse.envs.rearrange.scene.looks import PLAIN, Looks
from rollhouse.envs.rearrange.scene.mesh import COLOUR, LABEL, NORMALS, Floats, Mesh
from rollhouse.envs.rearrange.scene.objects import OBJECT_PITCH, OBJECT_SPAN, centred_in_view, gripper_mesh, object_mesh
from rollhouse.envs.rearrange.scene.raster import COVER, DEPTH, TRIANGLE, Pose, blank, blurred, rasterise, shade
from rollhouse.envs.rearrange.scene.texels import CLEAR, Words, colour_words, geometry_words
from rollhouse.envs.rearrange.world import CATEGORIES

SIZES = 18  # an object's sprite is 1 to this many 64ths of the frame across
GRIPPER_SPAN = 0.46
HAND_SIZE = 15  # of a held object
_DISTANCE = 4.0


class SpriteSheet(NamedTuple):
    """Square sprites of one size, one after another."""

    start: int
    side: int
    weight: Floats  # [side, side]: the mean opacity, which is 0 only where every sprite is clear


class Sprites(NamedTuple):
    """The sprite sheets of one resolution."""

    words: Words  # [2, texels], colour and geometry; begins with a frame's width of clear texels
    objects: tuple[SpriteSheet, ...]  # by size, from 1; a sprite for each of `CATEGORIES`, variant after variant
    gripper: SpriteSheet


@lru_cache(maxsize=4)
def draw_sprites(resolution: int, looks: Looks = PLAIN) -> Sprites:
    """Render every sprite."""
    detail = min(max(64, resolution // 2), 256)
    sides = [max(1, round(size * resolution / 64)) for size in range(1, SIZES + 1)]
    by_variant = []
    for variant in range(looks.variants):
        meshes = [centred_in_view(object_mesh(category, looks, variant)) for category in CATEGORIES]
        objects = _render_sprites(meshes, OBJECT_SPAN, detail, looks.shadow(variant))
        by_variant.append([_words(*objects, side) for side in sides])
    gripper = _render_sprites([gripper_mesh()], GRIPPER_SPAN, 2 * detail, 0)
    hand = _words(*gripper, max(1, round(HAND_SIZE * GRIPPER_SPAN / OBJECT_SPAN * resolution / 64)))

    words, strips = [np.repeat(np.array([[CLEAR << 24], [0]], np.int32), resolution, 1)], []
    for variants in [*zip(*by_variant, strict=True), (hand,)]:
        first, *others = ((1 - (colour >> 24) / CLEAR).mean(0) for colour, _ in variants)
        # Further variants take only the layers that are free, so the first draws the same with or without them.
        weight = np.where(first > 0, first, 1e-6 * sum(others))
        strips.append(SpriteSheet(sum(part.shape[1] for part in words), len(weight), weight))
        words += [each.reshape(2, -1) for each in variants]
    return Sprites(np.concatenate(words, 1), tuple(strips[:-1]), strips[-1])


def _words(rendered: Floats, classes: Floats, side: int) -> Words:
    """[2, sprites, side, side]: colour and geometry."""
    red, green, blue, opacity, cover, depth = _downsample(rendered, side)
    # A thin object that fills no pixel still owns the one that it fills most.
    solid = cover >= np.minimum(0.4, cover.max((1, 2), keepdims=True))
    geometry = geometry_words(depth / np.maximum(cover, 1e-6), classes) * solid
    return np.stack([colour_words(np.stack([red, green, blue], -1), opacity), geometry])


def _render_sprites(meshes: list[Mesh], span: float, detail: int, shadow: float) -> tuple[Floats, Floats]:
    """[6, meshes, detail, detail] of RGB, opacity, cover and depth past the origin; and the meshes' classes."""
    pose = Pose.aimed((0, 0, 0), _DISTANCE, OBJECT_PITCH, span / 2 / _DISTANCE)
    pictures = np.stack([shade(mesh, pose, rasterise(mesh, pose, blank(detail))) for mesh in meshes])
    pictures = np.moveaxis(pictures, -1, 0)
    cover = pictures[COVER]
    cast = np.stack([rasterise(_shadow_mesh(mesh), pose, blank(detail))[..., TRIANGLE] >= 0 for mesh in meshes])
    edge = np.minimum(np.arange(detail), np.arange(detail)[::-1]) / (0.07 * detail)
    fade = np.minimum(1, np.minimum(edge, edge[:, None]))
    # The faint halo keeps a pale object apart from a pale surface.
    darkness = shadow * fade * np.maximum(blurred(cast.astype(np.float32), 0.035), blurred(cover, 0.025))
    opacity = np.maximum(cover, darkness)
    rendered = np.stack([*pictures[:3], opacity, cover, (pictures[DEPTH] - _DISTANCE) * cover], dtype=np.float32)
    return rendered, np.array([mesh.triangles[0, LABEL] for mesh in meshes])[:, None, None]


def _shadow_mesh(mesh: Mesh) -> Mesh:
    """The mesh's shadow on the ground."""
    triangles = mesh.triangles.copy()
    projected = mesh.corners + mesh.corners[..., 2:] * (0.22, -0.02, -1) + (0.004, -0.008, 0)
    triangles[:, :NORMALS] = projected.reshape(-1, 9)
    triangles[:, NORMALS:COLOUR] = (0, 0, 1) * 3
    return Mesh(triangles)


def _downsample(pictures: Floats, side: int) -> Floats:
    """Averaged by area over the last two axes."""
    edges, cells = np.linspace(0, pictures.shape[-1], side + 1)[:, None], np.arange(pictures.shape[-1])
    overlap = (np.minimum(edges[1:], cells + 1) - np.maximum(edges[:-1], cells)).clip(0)
    weights = (overlap / overlap.sum(1, keepdims=True)).astype(np.float32)
    return weights @ pictures @ weights.T

"""A user's own textures for the apartments, and own models for the objects."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rollhouse.data.gltf import Y_UP, from_linear, to_linear
from rollhouse.data.pictures import picture_files, read_picture
from rollhouse.envs.rearrange.scene.mesh import COLOUR, FINISH, IMAGE, LABEL, NORMALS, Floats, Mesh, Paint, join
from rollhouse.envs.rearrange.scene.raster import NO_IMAGES, Atlas
from rollhouse.envs.rearrange.scene.style import Style, draw
from rollhouse.envs.rearrange.scene.variants import variant_mesh
from rollhouse.envs.rearrange.world import CATEGORIES
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import require

SURFACES = (*Style._fields, "rug", "poster")
SHARED_SURFACES = ("floor", "wall", "worktop", "rug", "poster")  # where a picture outside the subfolders may go
TEXTURE_SIDE, FINE_FACES = 128, 2000
Folder = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Looks:
    """Textures by surface and meshes by category, which replace the built-in ones; and how many variants to draw."""

    textures: Mapping[str, list[tuple[Any, float]]] = field(default_factory=dict)  # pixels, and width over height
    models: Mapping[str, Mesh] = field(default_factory=dict)
    variants: int = 1  # of each category, from the first of `variants.py`

    def mesh(self, category: str, variant: int) -> Mesh:
        """At about one unit across."""
        return variant_mesh(category, variant, self.models.get(category))

    def shadow(self, variant: int) -> float:
        """The opacity of a variant's shadow."""
        return 0.5

    def choose_textures(self, seed: int) -> tuple[dict[str, Paint], Atlas]:
        """One apartment's choice of a texture for each surface that has any."""
        chosen = {name: own[draw(seed, f"{name} texture", len(own))] for name, own in self.textures.items()}
        if not chosen:
            return {}, NO_IMAGES
        paints = {name: Paint(0xFFFFFF, IMAGE + 3 * index) for index, name in enumerate(chosen)}
        images, aspects = zip(*chosen.values(), strict=True)
        return paints, Atlas(np.stack(images), np.array(aspects))


PLAIN = Looks()
_BUILT_IN = {1: PLAIN}  # by their variants. Envs that share a `Looks` share its sprites


def read_looks(textures: Folder | None, assets: Folder | None, variants: int = 1) -> Looks:
    """Load the folders of the env's `textures` and `assets` arguments."""
    for name, folder in {"textures": textures, "assets": assets}.items():
        if not isinstance(folder, str | os.PathLike | None):
            raise InputError(f"{name} must be the path of a folder, not {folder!r}")
    if textures is None and assets is None:
        return _BUILT_IN.setdefault(variants, Looks(variants=variants))
    pictures = {} if textures is None else _read_textures(textures)
    return Looks(pictures, {} if assets is None else _read_models(assets), variants)


def _read_textures(folder: Folder) -> dict[str, list[tuple[Any, float]]]:
    found: dict[str, list[tuple[Any, float]]] = {}
    for name, paths in picture_files(folder).items():
        if name and name not in SURFACES:
            raise InputError(f"in {os.fspath(folder)}: {unknown_name('surface', name, SURFACES)}")
        for picture in map(read_picture, paths):
            pixels = np.array(picture.resize((TEXTURE_SIDE,) * 2, Image.Resampling.BICUBIC))
            for surface in [name] if name else SHARED_SURFACES:
                found.setdefault(surface, []).append((pixels, picture.width / picture.height))
    return found


def _read_models(folder: Folder) -> dict[str, Mesh]:
    paths = [
        path for path in sorted(Path(folder).expanduser().glob("[!.]*")) if path.suffix.lower() in (".glb", ".gltf")
    ]
    if not paths:
        raise InputError(f"{os.fspath(folder)} holds no model: a .glb or .gltf file named after its category")
    for path in paths:
        if path.stem not in CATEGORIES:
            raise InputError(f"in {os.fspath(folder)}: {unknown_name('category', path.stem, CATEGORIES)}")
    return {path.stem: read_model(path) for path in paths}


def read_model(path: Path) -> Mesh:
    """With z up, and one colour for each triangle."""
    trimesh = require("trimesh", "diffusion")
    try:
        parts = trimesh.load(path, force="scene", process=False).dump()
        mesh = join(*(_converted(part) for part in parts if len(getattr(part, "faces", ()))))
    except Exception as error:  # trimesh reports a damaged file by many types
        raise InputError(f"cannot read a mesh from {path}: {type(error).__name__}: {error}") from None
    if not np.isfinite(mesh.triangles).all() or (np.ptp(mesh.corners, axis=(0, 1)) > 0).sum() < 3:
        raise InputError(f"the model {path} is flat, or holds a number that is not finite")
    return mesh.placed(Y_UP.T)


def _converted(part: Any) -> Mesh:
    """A triangle's colour is the product of its material's, its texture's and its corners'."""
    material: Any = getattr(part.visual, "material", None)
    factor = getattr(material, "baseColorFactor", None)
    linear: Floats = np.ones(3) if factor is None else factor[:3] / 255
    own = part.visual.vertex_colors if material is None else part.visual.vertex_attributes.get("color")
    if own is not None:
        linear = linear * own[part.faces, :3].mean(1) / (1 if own.dtype.kind == "f" else np.iinfo(own.dtype).max)
    if getattr(material, "baseColorTexture", None) is not None and part.visual.uv is not None:
        linear = np.broadcast_to(linear, part.faces.shape)
        while len(part.faces) < FINE_FACES:
            part, linear = part.subdivide(), linear.repeat(4, 0)
        linear = linear * to_linear(material.to_color(part.visual.uv[part.faces].mean(1))[:, :3] / 255)
    triangles = np.zeros((len(part.faces), LABEL + 1))
    triangles[:, :NORMALS] = part.triangles.reshape(-1, 9)
    triangles[:, NORMALS:COLOUR] = np.tile(part.face_normals, 3)
    triangles[:, COLOUR:FINISH] = 255 * from_linear(linear)
    return Mesh(triangles)

"""Apartments and objects as a Habitat scene dataset: glTF meshes, and the JSON configs that habitat-sim reads."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from rollhouse.data.gltf import Y_UP, to_linear
from rollhouse.envs.rearrange.scene.apartments import TEST_APARTMENTS, TRAIN_APARTMENTS, VALIDATION_APARTMENTS
from rollhouse.envs.rearrange.scene.labels import CLASS_IDS, CLASSES
from rollhouse.envs.rearrange.scene.mesh import COLOUR, LABEL, Finish, Floats, Mesh, join, rotation_about
from rollhouse.envs.rearrange.scene.objects import object_mesh
from rollhouse.envs.rearrange.scene.raster import Pose
from rollhouse.envs.rearrange.scene.room import PLACE_OF_SPOT, PLACES, build_room
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, RECEPTACLES, SPOTS, SURFACES
from rollhouse.errors import InputError
from rollhouse.imports import require

VERSION = 1
_FRAME = {"up": [0, 1, 0], "front": [0, 0, -1]}
_SHIPPED = (*TRAIN_APARTMENTS, *VALIDATION_APARTMENTS, *TEST_APARTMENTS)


def export_habitat(directory: str | os.PathLike[str], apartments: Iterable[int] = _SHIPPED) -> Path:
    """Write the apartments with these seeds into a new or empty directory, and return the dataset's config file."""
    require("trimesh", "habitat")
    root, seeds = Path(directory), list(dict.fromkeys(apartments))
    if not seeds or not all(isinstance(seed, int | np.integer) and seed >= 0 for seed in seeds):
        raise InputError("apartments must be one or more seeds, each a whole number from 0")
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise InputError(f"{root} exists and is not an empty directory")
    folders = {"stages": "stages", "objects": "objects", "scene_instances": "scenes"}
    try:
        for folder in folders.values():
            (root / folder).mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write to {root}: {error.strerror}") from None

    for category in CATEGORIES:
        write_object(root / "objects", f"item_{category}", object_mesh(category))
    places = {str(seed): _write_apartment(root, int(seed)) for seed in seeds}
    _write_json(root / "places.json", {"version": VERSION, "classes": CLASSES, "apartments": places})
    # Written last, so that an interrupted export is not taken for a dataset.
    config = root / "rollhouse.scene_dataset_config.json"
    _write_json(config, {kind: {"paths": {".json": [folder]}} for kind, folder in folders.items()})
    return config


def write_object(folder: Path, name: str, mesh: Mesh) -> Path:
    """Write a mesh of one class and its object config, and return the config's path."""
    _write_glb(folder / f"{name}.glb", mesh)
    config = folder / f"{name}.object_config.json"
    semantic_id = int(mesh.triangles[0, LABEL])
    # Without a centre of mass, habitat-sim moves the origin to the middle of the mesh's bounds.
    _write_json(config, {"render_asset": f"{name}.glb", **_FRAME, "COM": [0, 0, 0], "semantic_id": semantic_id})
    return config


def quaternion_of(rotation: Floats) -> list[float]:
    """A rotation of our frame as (w, x, y, z) in Habitat's."""
    matrix = np.eye(4)
    matrix[:3, :3] = Y_UP @ rotation @ Y_UP.T
    return require("trimesh", "habitat").transformations.quaternion_from_matrix(matrix).tolist()


def camera_of(pose: Pose) -> dict[str, Any]:
    """A pose as Habitat's position, rotation and horizontal field of view."""
    right, down, forward = pose.axes
    return {
        "position": (Y_UP @ pose.eye).tolist(),
        "rotation": quaternion_of(np.stack([right, forward, -down], 1)),
        "hfov": float(np.degrees(2 * np.arctan(pose.spread))),
    }


def _write_apartment(root: Path, seed: int) -> dict[str, Any]:
    """Write the stage, the furniture and the scene, and return the apartment's entry in places.json."""
    # habitat-sim finds a template by substring, so no name may begin another.
    room, prefix = build_room(seed), f"apartment_{seed}"
    furniture = room.furniture.by_label()
    stage = join(room.shell, furniture[CLASS_IDS["decoration"]])
    _write_glb(root / "stages" / f"{prefix}_room.glb", stage)
    _write_json(root / "stages" / f"{prefix}_room.stage_config.json", {"render_asset": f"{prefix}_room.glb", **_FRAME})

    fixed = {f"{prefix}_{name}": furniture[CLASS_IDS[name]] for name in RECEPTACLES}
    for door, (closed, opened) in zip(DOORS, room.doors, strict=True):
        fixed[f"{prefix}_closed_{door}"] = closed
        write_object(root / "objects", f"{prefix}_open_{door}", opened)
    instances = []
    for name, mesh in fixed.items():
        write_object(root / "objects", name, mesh)
        instances.append(_instance(name, np.zeros(3), 0, "STATIC"))
    for index, category in enumerate(CATEGORIES):
        slot, surface = divmod(index, len(SURFACES))
        receptacle = RECEPTACLES.index(SURFACES[surface])
        point, heading = room.slots[receptacle, slot], room.headings[receptacle]
        instances.append(_instance(f"item_{category}", point, heading, "DYNAMIC"))
    scene = {
        "stage_instance": {"template_name": f"stages/{prefix}_room"},
        "translation_origin": "asset_local",
        "default_lighting": "",
        "object_instances": instances,
    }
    _write_json(root / "scenes" / f"{prefix}.scene_instance.json", scene)

    spots = (*SPOTS, *(PLACES[place] for place in PLACE_OF_SPOT[len(SPOTS) :]))
    return {
        "slots": dict(zip(RECEPTACLES, (room.slots @ Y_UP.T).round(4).tolist(), strict=True)),
        "cameras": {spot: camera_of(room.poses[place]) for spot, place in zip(spots, PLACE_OF_SPOT, strict=True)},
    }


def _instance(name: str, point: Floats, heading: float, motion: str) -> dict[str, Any]:
    return {
        "template_name": f"objects/{name}",
        "translation": (Y_UP @ point).round(4).tolist(),
        "rotation": quaternion_of(rotation_about("z", heading)),
        "motion_type": motion,
    }


def _write_glb(path: Path, mesh: Mesh) -> None:
    """One glTF mesh for each paint, in its plain colour."""
    trimesh = require("trimesh", "habitat")
    mesh = mesh.placed(Y_UP)
    corners, normals = mesh.corners.copy(), mesh.normals.copy()
    faces = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    backwards = (faces * normals.sum(1)).sum(1) < 0  # glTF tells a triangle's front by the order of its corners
    corners[backwards], normals[backwards] = corners[backwards, ::-1], normals[backwards, ::-1]
    vertices, has_area = np.concatenate([corners, normals], -1).round(6), np.linalg.norm(faces, axis=1) > 1e-12

    scene = trimesh.Scene()
    paints, paint_of = np.unique(mesh.triangles[:, COLOUR:LABEL], axis=0, return_inverse=True)
    for index, (*rgb, finish) in enumerate(paints):
        rows = vertices[(paint_of.ravel() == index) & has_area].reshape(-1, 6)
        shared, indices = np.unique(rows, axis=0, return_inverse=True)
        linear = to_linear(np.array(rgb) / 255)
        material = trimesh.visual.material.PBRMaterial(
            baseColorFactor=np.append(linear, 1.0),
            emissiveFactor=linear * (finish == Finish.GLOW),
            metallicFactor=0.5 if finish == Finish.METAL else 0.0,
            roughnessFactor=0.35 if finish in (Finish.GLOSS, Finish.METAL) else 0.9,
        )
        visual = trimesh.visual.TextureVisuals(material=material)
        part = trimesh.Trimesh(
            shared[:, :3], indices.reshape(-1, 3), vertex_normals=shared[:, 3:], visual=visual, process=False
        )
        scene.add_geometry(part, geom_name=f"paint_{index}")
    path.write_bytes(scene.export(file_type="glb", include_normals=True))


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")

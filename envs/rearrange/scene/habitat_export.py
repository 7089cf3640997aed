"""Apartments and objects as a Habitat scene dataset: glTF meshes, and the JSON configs that habitat-sim reads."""

import json
import os
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from math import pi
from pathlib import Path
from typing import Any

import numpy as np

from rollhouse.data.gltf import Y_UP, to_linear
from rollhouse.envs.external.habitat_imports import import_habitat_sim
from rollhouse.envs.rearrange.scene.apartments import TEST_APARTMENTS, TRAIN_APARTMENTS, VALIDATION_APARTMENTS
from rollhouse.envs.rearrange.scene.habitat_pointnav import navmesh_of, write_pointnav
from rollhouse.envs.rearrange.scene.labels import CLASSES
from rollhouse.envs.rearrange.scene.mesh import COLOUR, LABEL, Finish, Floats, Mesh, join, rotation_about
from rollhouse.envs.rearrange.scene.objects import object_mesh
from rollhouse.envs.rearrange.scene.raster import Pose
from rollhouse.envs.rearrange.scene.room import PLACE_OF_SPOT, PLACES, build_room
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, RECEPTACLES, SPOTS, SURFACES
from rollhouse.errors import InputError, whole_number
from rollhouse.imports import require

VERSION = 1
EPISODES = 100
_FRAME = {"up": [0, 1, 0], "front": [0, 0, -1]}
_SHIPPED = (*TRAIN_APARTMENTS, *VALIDATION_APARTMENTS, *TEST_APARTMENTS)
_SHELL = ("floor", "wall", "decoration")

# Without a config of ours, habitat-sim reads one from the working directory, or else leaves its output linear.
_SHADER = {"map_output_to_srgb": True, "enable_ibl": False, "use_burley_diffuse": False, "direct_light_intensity": pi}
# Where each light comes from, and its intensity: a least-squares fit to the native shading. The first four, at the
# corners of a tetrahedron, stand in for ambient light.
_LIGHTS = (
    *((corner, "global", 0.226) for corner in ((1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1))),
    ((-0.38, -0.42, 0.824), "global", 0.565),
    ((0, -1, 0), "camera", 0.309),
)
_LOOK = {"default_lighting": "daylight", "default_pbr_shader_config": "daylight"}


def export_habitat(
    directory: str | os.PathLike[str], apartments: Iterable[int] = _SHIPPED, episodes: int | None = None
) -> Path:
    """Write the apartments with these seeds into a new or empty directory, and return the dataset's config file.

    Each also gets a navmesh and `episodes` of PointNav, which take habitat-sim: by default 100 if it is installed.
    """
    require("trimesh", "habitat")
    root, seeds = Path(directory), list(dict.fromkeys(apartments))
    if not seeds or not all(isinstance(seed, int | np.integer) and seed >= 0 for seed in seeds):
        raise InputError("apartments must be one or more seeds, each a whole number from 0")
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise InputError(f"{root} exists and is not an empty directory")
    if episodes is None and not find_spec("habitat_sim"):
        warnings.warn("habitat-sim is not installed, so the export has no navmeshes or PointNav episodes", stacklevel=2)
        episodes = 0
    episodes = whole_number("episodes", EPISODES if episodes is None else episodes, 0)
    habitat_sim = import_habitat_sim("exporting PointNav episodes") if episodes else None
    try:
        dataset = _start_dataset(root)
    except OSError as error:
        raise InputError(f"cannot write to {root}: {error.strerror}") from None

    for category in CATEGORIES:
        write_object(root / "objects", f"item_{category}", object_mesh(category))
    scenes = {int(seed): root.resolve() / "scenes" / f"apartment_{seed}.scene_instance.json" for seed in seeds}
    places = {str(seed): _write_apartment(root, seed, scene, bool(episodes)) for seed, scene in scenes.items()}
    _write_json(root / "places.json", {"version": VERSION, "classes": CLASSES, "apartments": places})
    config, draft = (root / f"{name}.scene_dataset_config.json" for name in ("rollhouse", "unfinished"))
    if habitat_sim:
        _write_json(draft, dataset)
        write_pointnav(habitat_sim, draft.resolve(), config.resolve(), scenes, episodes)
        draft.unlink()
        dataset["navmesh_instances"] = {path.stem: f"scenes/{path.name}" for path in map(navmesh_of, scenes.values())}
    _write_json(config, dataset)  # last, so that an interrupted export is not taken for a dataset
    return config


def write_empty_dataset(root: Path) -> tuple[Path, Path]:
    """Write a dataset whose one scene has only our lights, and return the configs of both."""
    config, scene = root / "empty.scene_dataset_config.json", root / "scenes" / "empty.scene_instance.json"
    _write_json(config, _start_dataset(root))
    _write_json(scene, {"stage_instance": {"template_name": "NONE"}, **_LOOK})
    return config, scene


def write_object(folder: Path, name: str, mesh: Mesh, collides: bool = True) -> Path:
    """Write a mesh of one class and its object config, and return the config's path."""
    _write_glb(folder / f"{name}.glb", mesh)
    config = folder / f"{name}.object_config.json"
    own = {"semantic_id": int(mesh.triangles[0, LABEL]), "is_collidable": collides}
    # Without a centre of mass, habitat-sim moves the origin to the middle of the mesh's bounds.
    _write_json(config, {"render_asset": f"{name}.glb", **_FRAME, "COM": [0, 0, 0], **own})
    return config


def quaternion_of(rotation: Floats) -> list[float]:
    """A rotation of our frame as (w, x, y, z) in Habitat's."""
    matrix = np.eye(4)
    matrix[:3, :3] = Y_UP @ rotation @ Y_UP.T
    return require("trimesh", "habitat").transformations.quaternion_from_matrix(matrix).tolist()


def upright(pose: Pose) -> Floats:
    """The rotation of our frame that turns a level camera, looking along +y, to this pose."""
    right, down, forward = pose.axes
    return np.stack([right, forward, -down], 1)


def camera_of(pose: Pose) -> dict[str, Any]:
    """A pose as Habitat's position, rotation and horizontal field of view."""
    return {
        "position": (Y_UP @ pose.eye).tolist(),
        "rotation": quaternion_of(upright(pose)),
        "hfov": float(np.degrees(2 * np.arctan(pose.spread))),
    }


def _start_dataset(root: Path) -> dict[str, Any]:
    """Make the folders and write the lights, and return the content of the dataset's config."""
    folders = {"stages": "stages", "objects": "objects", "light_setups": "lights", "scene_instances": "scenes"}
    for folder in folders.values():
        (root / folder).mkdir(parents=True)
    white = {"type": "directional", "color": [1.0, 1.0, 1.0]}
    lights = {
        str(index): {**white, "direction": (-Y_UP @ source).tolist(), "position_model": model, "intensity": intensity}
        for index, (source, model, intensity) in enumerate(_LIGHTS)
    }
    _write_json(root / "lights" / "daylight.lighting_config.json", {"lights": lights})
    shaders = {"configs": [{"template_handle": "daylight", "attributes": _SHADER}]}
    return {kind: {"paths": {".json": [folder]}} for kind, folder in folders.items()} | {"pbr_ibl_configs": shaders}


def _write_apartment(root: Path, seed: int, path: Path, has_navmesh: bool) -> dict[str, Any]:
    """Write the stage, the furniture and the scene at `path`, and return the apartment's entry in places.json."""
    # habitat-sim finds a template by substring, so no name may begin another.
    room, prefix = build_room(seed), f"apartment_{seed}"
    parts = {CLASSES[label]: mesh for label, mesh in join(room.shell, room.furniture).by_label().items()}
    # A stage has no semantic id, and an object collides as its convex hull. So the shell is seen as objects and met as
    # the stage, which shows only a copy of the floor, hidden beneath it.
    _write_glb(root / "stages" / f"{prefix}_room.glb", join(*(parts[name] for name in _SHELL)))
    _write_glb(root / "stages" / f"{prefix}_subfloor.glb", parts["floor"].moved(z=-0.02))
    stage = {"render_asset": f"{prefix}_subfloor.glb", "collision_asset": f"{prefix}_room.glb", **_FRAME}
    _write_json(root / "stages" / f"{prefix}_room.stage_config.json", stage)

    fixed = {name: parts[name] for name in (*_SHELL, *RECEPTACLES)}
    for door, (closed, opened) in zip(DOORS, room.doors, strict=True):
        fixed[f"closed_{door}"] = closed
        write_object(root / "objects", f"{prefix}_open_{door}", opened)
    instances = []
    for name, mesh in fixed.items():
        write_object(root / "objects", f"{prefix}_{name}", mesh, collides=name not in _SHELL)
        instances.append(_instance(f"{prefix}_{name}", np.zeros(3), 0, "STATIC"))
    for index, category in enumerate(CATEGORIES):
        slot, surface = divmod(index, len(SURFACES))
        receptacle = RECEPTACLES.index(SURFACES[surface])
        point, heading = room.slots[receptacle, slot], room.headings[receptacle]
        instances.append(_instance(f"item_{category}", point, heading, "DYNAMIC"))
    scene = {
        "stage_instance": {"template_name": f"stages/{prefix}_room"},
        "translation_origin": "asset_local",
        **_LOOK,
        "object_instances": instances,
    }
    _write_json(path, scene | ({"navmesh_instance": prefix} if has_navmesh else {}))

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
            baseColorFactor=np.append(linear * (finish != Finish.GLOW), 1.0),
            emissiveFactor=linear * (finish == Finish.GLOW),
            metallicFactor=0.15 if finish == Finish.METAL else 0.0,  # with no surroundings to mirror, more is dark
            roughnessFactor=0.35 if finish in (Finish.GLOSS, Finish.METAL) else 1.0,
        )
        visual = trimesh.visual.TextureVisuals(material=material)
        part = trimesh.Trimesh(
            shared[:, :3], indices.reshape(-1, 3), vertex_normals=shared[:, 3:], visual=visual, process=False
        )
        scene.add_geometry(part, geom_name=f"paint_{index}")
    path.write_bytes(scene.export(file_type="glb", include_normals=True, tree_postprocessor=_without_sheen))


def _without_sheen(gltf: dict[str, Any]) -> None:
    """Rough paints would still reflect a little of each light, which turns dark colours grey."""
    gltf["extensionsUsed"] = ["KHR_materials_specular"]
    for material in gltf["materials"]:
        if material["pbrMetallicRoughness"]["roughnessFactor"] == 1:
            material["extensions"] = {"KHR_materials_specular": {"specularFactor": 0.0}}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")

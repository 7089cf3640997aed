"""LangRearrange drawn by habitat-sim."""

import atexit
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.data.gltf import Y_UP
from rollhouse.envs.external.habitat_imports import gpu_device_id, import_habitat_sim
from rollhouse.envs.rearrange.scene.camera import MAX_DEPTH, Camera, Scene
from rollhouse.envs.rearrange.scene.habitat_export import camera_of, upright, write_empty_dataset, write_object
from rollhouse.envs.rearrange.scene.labels import CLASSES
from rollhouse.envs.rearrange.scene.mesh import LABEL, Floats, Mesh, join, rotation_about
from rollhouse.envs.rearrange.scene.objects import OBJECT_PITCH, OBJECT_SPAN, centred_in_view, gripper_mesh, object_mesh
from rollhouse.envs.rearrange.scene.raster import Pose
from rollhouse.envs.rearrange.scene.room import PLACE_OF_SPOT, build_room
from rollhouse.envs.rearrange.scene.texels import Words, geometry_words
from rollhouse.envs.rearrange.scene.views import FIRST_DOOR, FIRST_SLOT, HAND, HELD, hand_depth
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, SLOTS
from rollhouse.imports import require

_USER = 'renderer="habitat"'
_LEAST_SAMPLES = 192  # across a frame. habitat-sim doesn't antialias, so a small one is drawn larger and averaged
_Frame = tuple[NDArray[np.uint8], Words | None]


class Placement(NamedTuple):
    """A mesh and its pose in a scene."""

    name: str  # the same for the same mesh
    mesh: Mesh
    rotation: Floats = np.eye(3)
    offset: Floats = np.zeros(3)
    overlay: int = 0


def placements(seed: int, place: int, contents: Sequence[int]) -> Iterator[Placement]:
    """Everything in one scene, given its row of the overlays' contents."""
    room = build_room(seed)
    for label, mesh in join(room.shell, room.furniture).by_label().items():
        yield Placement(f"apartment_{seed}_{CLASSES[label]}", mesh)
    for door, states, is_open in zip(DOORS, room.doors, contents[FIRST_DOOR:], strict=True):
        yield Placement(f"apartment_{seed}_{'open' if is_open else 'closed'}_{door}", states[is_open])
    for index, content in enumerate(contents[FIRST_SLOT:HELD]):
        if content:
            category, (receptacle, slot) = CATEGORIES[content - 1], divmod(index, SLOTS)
            mesh, turn = object_mesh(category), rotation_about("z", room.headings[receptacle])
            point = _standing_point(mesh, room.slots[receptacle, slot], room.poses[receptacle])
            yield Placement(f"item_{category}", mesh, turn, point, FIRST_SLOT + index)
    pose = room.poses[place]
    ray = np.array([*(pose.spread * (2 * np.array(HAND) - 1)), 1])
    hand = pose.eye + hand_depth(pose) * ray @ pose.axes
    # The hand is low in the frame, so the line of sight to it already looks down.
    tilt = pose.axes.T @ Pose.aimed((0, 0, 0), 1, OBJECT_PITCH - math.degrees(math.atan(ray[1])), 1).axes
    yield Placement("gripper", gripper_mesh(), tilt, hand)
    if contents[HELD]:
        category = CATEGORIES[contents[HELD] - 1]
        yield Placement(f"held_{category}", centred_in_view(object_mesh(category)), tilt, hand, HELD)


def _standing_point(mesh: Mesh, slot: Floats, pose: Pose) -> Floats:
    """A little towards the robot, which then sees the object centred on its slot, as its sprite is."""
    east, north, up = pose.eye - slot
    up = max(up, math.hypot(east, north))  # from a flat angle, it would leave its shelf
    return slot + np.array([east, north, 0]) * mesh.corners[..., 2].max() / (2 * up)


class HabitatCamera(Camera):
    """Has habitat-sim draw each scene, a frame at a time. It reads the state on the host."""

    def __init__(self, apartment_seeds: Sequence[int], resolution: int, device: str | torch.device = "cpu") -> None:
        import_habitat_sim(_USER)
        require("trimesh", "habitat")
        super().__init__(apartment_seeds, resolution, device)

    def _clear_caches(self) -> None:
        super()._clear_caches()
        self._last: dict[tuple[Any, ...], _Frame] = {}

    def _bake_all(self) -> None:
        """habitat-sim needs no baked views."""

    def _frames(self, scene: Scene, contents: Tensor, geometry: bool) -> tuple[Tensor, Tensor | None]:
        rows = zip(scene.apartment.tolist(), scene.spot.tolist(), contents.tolist(), strict=True)
        views = [
            (self.apartment_seeds[apartment], PLACE_OF_SPOT[spot], tuple(shown), self.resolution, geometry)
            for apartment, spot, shown in rows
        ]
        thread, simulator = _shared_simulator(os.getpid(), gpu_device_id(self.device.index))
        # Rows that have not changed keep their frames, and those of one apartment are drawn together.
        self._last = {view: self._last.get(view) or thread.apply(simulator.draw, view) for view in sorted(set(views))}
        frames = (len(views), self.resolution, self.resolution)
        rgb, solid = np.empty((*frames, 3), np.uint8), np.empty(frames, np.int32)
        for row, view in enumerate(views):
            rgb[row], words = self._last[view]
            if words is not None:
                solid[row] = words
        return torch.from_numpy(rgb).to(self.device), torch.from_numpy(solid).to(self.device) if geometry else None


@cache
def _shared_simulator(process: int, gpu: int) -> tuple[ThreadPool, "_Simulator"]:
    """One simulator for all of a process's cameras, which lasts until it exits, and the thread to call it on.

    A thread's first simulator owns its graphics context, and any other aborts the process once that one has closed.
    """
    thread = ThreadPool(1)
    simulator = thread.apply(_Simulator, (gpu,))

    @atexit.register
    def close() -> None:
        if os.getpid() == process:  # a fork has no such thread
            thread.apply(simulator.close)
            thread.terminate()

    return thread, simulator


class _Simulator:
    """An empty scene of habitat-sim's, into which each frame's meshes are put."""

    def __init__(self, gpu: int) -> None:
        self._habitat, self._magnum = import_habitat_sim(_USER), import_module("magnum")
        self._folder = tempfile.TemporaryDirectory(prefix="rollhouse-habitat-")
        self._templates: dict[str, int] = {}
        self._bodies: dict[tuple[str, int], Any] = {}
        backend = self._habitat.SimulatorConfiguration()
        backend.scene_dataset_config_file, backend.scene_id = map(str, write_empty_dataset(Path(self._folder.name)))
        backend.enable_physics, backend.gpu_device_id = False, gpu
        # Materials are loaded only if it starts with a colour sensor.
        agent = self._habitat.AgentConfiguration(sensor_specifications=[self._sensor_spec("COLOR", 1)])
        self._simulator = self._habitat.Simulator(self._habitat.Configuration(backend, [agent]))
        lights, models = self._simulator.get_current_light_setup(), self._habitat.gfx.LightPositionModel
        for light in lights:  # they turn with each object, which is lit alike at every wall, as its sprite is
            light.model = models.Object if light.model == models.Global else light.model
        self._simulator.set_light_setup(lights)
        self._head = self._simulator.get_agent(0).scene_node

    def draw(self, seed: int, place: int, contents: Sequence[int], resolution: int, geometry: bool) -> _Frame:
        pose = build_room(seed).poses[place]
        self._arrange(thing for thing in placements(seed, place, contents) if _may_show(thing, pose))
        hfov, samples = camera_of(pose)["hfov"], math.ceil(_LEAST_SAMPLES / resolution)
        self._move(self._head, upright(pose), pose.eye)
        colour = self._observe("COLOR", samples * resolution, hfov)[..., :3]
        rgb = colour.reshape(resolution, samples, resolution, samples, 3).mean((1, 3)).round().astype(np.uint8)
        if not geometry:
            return rgb, None
        depth, semantic = (self._observe(kind, resolution, hfov) for kind in ("DEPTH", "SEMANTIC"))
        return rgb, geometry_words(depth.clip(0, MAX_DEPTH), semantic)

    def close(self) -> None:
        self._bodies.clear()
        self._simulator.close()
        self._folder.cleanup()

    def _sensor_spec(self, kind: str, side: int) -> Any:
        spec = self._habitat.CameraSensorSpec()
        spec.uuid, spec.sensor_type = f"{kind}_{side}", getattr(self._habitat.SensorType, kind)
        spec.resolution, spec.position, spec.channels = [side, side], [0.0, 0.0, 0.0], 4 if kind == "COLOR" else 1
        return spec

    def _observe(self, kind: str, side: int, hfov: float) -> NDArray[Any]:
        sensor = self._simulator.sensors.get(f"{kind}_{side}")
        sensor = sensor or self._simulator.create_sensor(self._sensor_spec(kind, side), self._head)
        sensor.sensor_object.fov = hfov
        sensor.draw_observation()
        return np.asarray(sensor.get_observation())

    def _arrange(self, things: Iterator[Placement]) -> None:
        objects = self._simulator.get_rigid_object_manager()
        wanted = {(thing.name, thing.overlay): thing for thing in things}
        for key in self._bodies.keys() - wanted.keys():
            objects.remove_object_by_id(self._bodies.pop(key).object_id)
        for key, thing in wanted.items():
            if key not in self._bodies:
                self._bodies[key] = body = objects.add_object_by_template_id(self._template(thing))
                body.semantic_id = int(thing.mesh.triangles[0, LABEL]) | thing.overlay << 8  # as in a geometry word
            self._move(self._bodies[key], thing.rotation, thing.offset)

    def _template(self, thing: Placement) -> int:
        if thing.name not in self._templates:
            config = write_object(Path(self._folder.name), thing.name, thing.mesh)
            (self._templates[thing.name],) = self._simulator.get_object_template_manager().load_configs(str(config))
        return self._templates[thing.name]

    def _move(self, node: Any, rotation: Floats, offset: Floats) -> None:
        matrix = np.eye(4, dtype=np.float32)
        matrix[:3, :3], matrix[:3, 3] = Y_UP @ rotation @ Y_UP.T, Y_UP @ offset
        node.transformation = self._magnum.Matrix4(matrix)


def _may_show(thing: Placement, pose: Pose) -> bool:
    """False for an object that is well outside the view. Adding one to the scene costs more than drawing it."""
    *across, ahead = pose.axes @ (thing.offset - pose.eye)
    return not thing.overlay or max(map(abs, across)) < pose.spread * ahead + 2 * OBJECT_SPAN

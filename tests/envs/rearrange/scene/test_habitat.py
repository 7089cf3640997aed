import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import trimesh
from random_scenes import facing, random_scenes, rows_of

import rollhouse
from rollhouse.envs.external.habitat_imports import gpu_device_id, import_habitat_sim
from rollhouse.envs.rearrange.scene.camera import Camera
from rollhouse.envs.rearrange.scene.habitat_camera import HabitatCamera, placements
from rollhouse.envs.rearrange.scene.habitat_export import export_habitat
from rollhouse.envs.rearrange.scene.labels import CLASS_IDS
from rollhouse.envs.rearrange.scene.mesh import join
from rollhouse.envs.rearrange.scene.objects import OBJECT_PITCH
from rollhouse.envs.rearrange.scene.raster import CLASS, blank, rasterise, shade
from rollhouse.envs.rearrange.scene.room import PLACE_OF_SPOT, build_room
from rollhouse.envs.rearrange.scene.views import HELD, OVERLAYS
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, RECEPTACLES, SPOTS, SURFACES
from rollhouse.errors import InputError, MissingExtraError

SEED = 2000
needs_habitat = pytest.mark.skipif(not importlib.util.find_spec("habitat_sim"), reason="habitat-sim is not installed")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return export_habitat(tmp_path_factory.mktemp("habitat") / "new", [SEED], episodes=0)


def read(path):
    return json.loads(path.read_text())


def load(config, asset="render_asset"):
    return trimesh.load_scene(config.parent / read(config)[asset])


@pytest.fixture(scope="module")
def placed(dataset):
    """The meshes of the exported scene by name, put together from the files alone."""
    root = dataset.parent
    scene = read(root / read(dataset)["scene_instances"]["paths"][".json"][0] / f"apartment_{SEED}.scene_instance.json")
    stage = root / f"{scene['stage_instance']['template_name']}.stage_config.json"
    meshes = {"stage": load(stage, "collision_asset").to_mesh()}
    for instance in scene["object_instances"]:
        mesh = load(root / f"{instance['template_name']}.object_config.json").to_mesh()
        mesh.apply_transform(trimesh.transformations.quaternion_matrix(instance["rotation"]))
        name = instance["template_name"].removeprefix("objects/").removeprefix(f"apartment_{SEED}_")
        meshes[name] = mesh.apply_translation(instance["translation"])
    return meshes


def test_every_model_loads_with_colours_and_faces_outwards(dataset):
    configs = sorted(dataset.parent.glob("objects/*.object_config.json"))
    assert len(configs) == len(CATEGORIES) + len(RECEPTACLES) + 2 * len(DOORS) + len(["floor", "wall", "decoration"])
    for config in configs:
        for part in load(config).geometry.values():
            assert ((part.face_normals * part.vertex_normals[part.faces].sum(1)).sum(1) > -1e-3).all(), config.name
    apple = dataset.parent / "objects/item_apple.object_config.json"
    red, green, blue, _ = max(load(apple).geometry.values(), key=lambda part: part.area).visual.material.baseColorFactor
    assert red > 100 > 20 > max(green, blue)
    assert load(apple).to_mesh().volume > 0
    for name in ("item_apple", f"apartment_{SEED}_floor", f"apartment_{SEED}_wall"):
        assert read(apple.parent / f"{name}.object_config.json")["semantic_id"] == CLASS_IDS[name.rpartition("_")[2]]
    names = [config.name.removesuffix(".object_config.json") for config in configs]
    assert not any(name != other and name in other for name in names for other in names)


def test_the_scene_is_upright_with_each_object_on_a_surface(dataset, placed):
    low, high = placed["stage"].bounds
    assert (low[1], high[1]) == pytest.approx((-0.1, 2.7))
    assert all((mesh.bounds[0] >= low).all() and (mesh.bounds[1] <= high).all() for mesh in placed.values())
    slots = read(dataset.parent / "places.json")["apartments"][str(SEED)]["slots"]
    for category in CATEGORIES:
        bounds = placed[f"item_{category}"].bounds
        foot = np.array([bounds[:, 0].mean(), bounds[0, 1], bounds[:, 2].mean()])
        (surface,) = [name for name in SURFACES if np.linalg.norm(slots[name] - foot, axis=1).min() < 0.01]
        assert trimesh.bounds.contains(np.add(placed[surface].bounds, [[0], [0.001]]), [foot]).all()


def test_each_camera_looks_at_its_slots(dataset):
    places = read(dataset.parent / "places.json")["apartments"][str(SEED)]
    assert set(places["cameras"]) >= set(SPOTS)
    for name in RECEPTACLES:
        camera = places["cameras"][name]
        rotation = trimesh.transformations.quaternion_matrix(camera["rotation"])[:3, :3]
        local = (np.array(places["slots"][name]) - camera["position"]) @ rotation
        assert (np.abs(local[:, :2]) < -local[:, 2:] * np.tan(np.radians(camera["hfov"] / 2))).all()
        assert rotation[1, 1] > 0.5 and rotation[1, 0] == pytest.approx(0)  # upright, with no roll


def test_an_export_overwrites_nothing(dataset, tmp_path):
    for target in (dataset.parent, dataset, dataset / "below_a_file"):
        with pytest.raises(InputError, match=target.name):
            export_habitat(target, [SEED], episodes=0)
    for apartments in ([], [-1], ["test"]):
        with pytest.raises(InputError, match="seeds"):
            export_habitat(tmp_path / "unmade", apartments)
    assert not (tmp_path / "unmade").exists()


def test_what_habitat_is_given_matches_the_native_frames():
    """Draws the placements as true meshes, which also holds the native camera's sprites to the geometry."""
    camera, scene = Camera([SEED], 64), random_scenes(1, fill=0.2)
    native = camera.draw(scene, segmentation=True)["segmentation"][..., 0].numpy()
    for spot, contents in enumerate(camera._contents(scene).tolist()):
        things = placements(SEED, PLACE_OF_SPOT[spot], contents)
        mesh = join(*(thing.mesh.placed(thing.rotation, thing.offset) for thing in things))
        pose = build_room(SEED).poses[PLACE_OF_SPOT[spot]]
        classes = shade(mesh, pose, rasterise(mesh, pose, blank(128)), 2)[..., CLASS]
        assert (classes == native[spot]).mean() > 0.85, spot
        assert not scene.held[spot] or scene.held[spot] in classes[52:, 26:38]


def test_the_held_object_is_seen_from_as_high_as_its_sprite():
    contents = [0] * OVERLAYS
    contents[HELD] = 1
    for place, pose in enumerate(build_room(SEED).poses):
        *_, held = placements(SEED, place, contents)
        sight = (pose.eye - held.offset) @ held.rotation
        assert np.degrees(np.arctan2(sight[2], -sight[1])) == pytest.approx(OBJECT_PITCH)


def test_what_needs_habitat_sim_says_so(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "habitat_sim", None)
    with pytest.raises(MissingExtraError, match="needs habitat-sim"):
        HabitatCamera([SEED], 64)
    with pytest.raises(MissingExtraError, match="PointNav episodes needs habitat-sim"):
        export_habitat(tmp_path, [SEED], episodes=5)
    with pytest.warns(UserWarning, match="no navmeshes"):
        assert export_habitat(tmp_path, [SEED]).exists() and not (tmp_path / "pointnav.yaml").exists()


@needs_habitat
def test_habitat_sim_draws_what_the_native_camera_does():
    scene, layers = random_scenes(1, fill=0.2), {"depth": True, "segmentation": True}
    frames, native = HabitatCamera([SEED], 64).draw(scene, **layers), Camera([SEED], 64).draw(scene, **layers)
    assert frames["rgb"].numpy().mean() == pytest.approx(native["rgb"].numpy().mean(), rel=0.05)
    assert (frames["rgb"].float() - native["rgb"]).abs().mean() < 16
    assert torch.mean((frames["segmentation"] == native["segmentation"]).float()) > 0.9
    assert (frames["depth"] - native["depth"]).abs().median() < 0.05


@needs_habitat
def test_a_frame_does_not_depend_on_those_drawn_before():
    scene = facing(random_scenes(2, fill=0.2), "sofa", "fridge")
    together = HabitatCamera([SEED, 0], 32).draw(scene, boxes=True)
    for row in reversed(range(len(scene.spot))):
        alone = HabitatCamera([SEED, 0], 32).draw(rows_of(scene, [row]), boxes=True)
        assert all(torch.equal(alone[key][0], together[key][row]) for key in alone)


_CLOSING = """
import sys, threading, numpy, rollhouse
first, second = (rollhouse.make("LangRearrange-v0", 1, "cpu", renderer="habitat", split="new_scenes") for _ in "ab")
numpy.save(sys.argv[1], first.reset(seed=0).obs["rgb"].numpy())
second.reset()
assert first.render().shape == (448, 448, 3)
first.close()
thread = threading.Thread(target=second.reset)
thread.start()
thread.join()
print(second.render().mean() > 50)
"""


@needs_habitat
@pytest.mark.slow
def test_envs_close_in_any_order_or_never_and_draw_alike_in_any_directory(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "default.pbr_config.json").write_text('{"direct_light_intensity": 0.1, "gamma": 1}')
    done = subprocess.run([sys.executable, "-c", _CLOSING, "frame"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    with rollhouse.make("LangRearrange-v0", 1, "cpu", renderer="habitat", split="new_scenes") as env:
        assert np.array_equal(env.reset(seed=0).obs["rgb"], np.load(tmp_path / "frame.npy"))


@needs_habitat
def test_habitat_sim_shows_the_dataset_as_the_native_camera_does(tmp_path):
    habitat_sim = import_habitat_sim("the test")
    dataset = export_habitat(tmp_path, [SEED], episodes=1)
    camera = read(tmp_path / "places.json")["apartments"][str(SEED)]["cameras"]["start_0"]
    backend, sensors = habitat_sim.SimulatorConfiguration(), [habitat_sim.CameraSensorSpec() for _ in range(2)]
    backend.scene_dataset_config_file, backend.scene_id = str(dataset), f"apartment_{SEED}.scene_instance.json"
    backend.gpu_device_id = gpu_device_id()
    for sensor, kind in zip(sensors, ("COLOR", "SEMANTIC"), strict=True):
        sensor.uuid, sensor.sensor_type = kind, getattr(habitat_sim.SensorType, kind)
        sensor.resolution, sensor.position, sensor.hfov = [64, 64], [0.0, 0.0, 0.0], camera["hfov"]
    agent = habitat_sim.AgentConfiguration(sensor_specifications=sensors)
    with habitat_sim.Simulator(habitat_sim.Configuration(backend, [agent])) as simulator:
        w, x, y, z = camera["rotation"]
        simulator.get_agent(0).set_state(habitat_sim.AgentState(np.array(camera["position"]), [x, y, z, w]))
        seen = {kind: frame.copy() for kind, frame in simulator.get_sensor_observations().items()}
        assert simulator.pathfinder.is_loaded and simulator.pathfinder.is_navigable([0.0, 0.1, 0.0])
    scene = rows_of(random_scenes(1, fill=0, doors=0, holding=0), [len(SPOTS)])
    native = {key: value[0].numpy() for key, value in Camera([SEED], 64).draw(scene, segmentation=True).items()}
    room = native["segmentation"][..., 0] != CLASS_IDS["robot"]
    assert seen["SEMANTIC"].all() and (seen["SEMANTIC"] == native["segmentation"][..., 0])[room].mean() > 0.85
    assert seen["COLOR"][room][:, :3].mean() == pytest.approx(native["rgb"][room].mean(), rel=0.1)

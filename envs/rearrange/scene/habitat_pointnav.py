"""Navmeshes and PointNav episodes for exported apartments, with the config that has habitat-lab run them."""

import gzip
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from rollhouse.engine.random import derive_seed
from rollhouse.envs.rearrange.scene.apartments import TEST_APARTMENTS, VALIDATION_APARTMENTS

_SHORTEST = 1.0  # metres from a start to its goal, as in habitat-lab's own datasets

_CONFIG = """\
# @package _global_
defaults:
  - /habitat: habitat_config_base
  - /habitat/task: pointnav
  - /habitat/simulator/sensor_setups@habitat.simulator.agents.main_agent: depth_agent
  - /habitat/dataset/pointnav: habitat_test
  - _self_

habitat:
  dataset:
    split: {split}
    data_path: {data_path}
    scenes_dir: {scenes_dir}
  environment:
    max_episode_steps: 200
  simulator:
    navmesh_include_static_objects: true  # the walls and the furniture
    habitat_sim_v0:
      gpu_device_id: -1
    agents:
      main_agent:
        sim_sensors:
          depth_sensor:
            width: 64
            height: 64
"""


def write_pointnav(
    habitat_sim: ModuleType, draft: Path, dataset: Path, scenes: Mapping[int, Path], episodes: int
) -> None:
    """Write a navmesh beside each seed's scene, `episodes` for each, and `pointnav.yaml`.

    `draft` is a config of the dataset that will be at `dataset`. Every path is absolute.
    """
    backend, settings = habitat_sim.SimulatorConfiguration(), habitat_sim.NavMeshSettings()
    settings.include_static_objects = True  # the rest suit habitat-lab's default agent, so it needn't compute its own
    backend.scene_dataset_config_file, backend.navmesh_settings = str(draft), settings
    mediator = habitat_sim.metadata.MetadataMediator(backend)  # so that the dataset is read once
    agents = [habitat_sim.AgentConfiguration(sensor_specifications=[])]
    splits: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for seed, scene in scenes.items():
        backend.scene_id = str(scene)
        with habitat_sim.Simulator(habitat_sim.Configuration(backend, agents, mediator)) as simulator:
            simulator.pathfinder.save_nav_mesh(str(navmesh_of(scene)))
            own = splits["test" if seed in TEST_APARTMENTS else "val" if seed in VALIDATION_APARTMENTS else "train"]
            for episode in islice(_episodes(habitat_sim, simulator.pathfinder, seed), episodes):
                names = {"episode_id": str(len(own)), "scene_id": scene.name, "scene_dataset_config": str(dataset)}
                own.append(names | episode)

    folder = dataset.parent / "pointnav"
    folder.mkdir()
    for split, own in splits.items():
        (folder / f"{split}.json.gz").write_bytes(gzip.compress(json.dumps({"episodes": own}).encode(), mtime=0))
    literal = str(folder).replace("{", "{{").replace("}", "}}")  # habitat-lab formats this path
    paths = {"data_path": literal + "/{split}.json.gz", "scenes_dir": scene.parent}
    quoted = {name: json.dumps(str(path), ensure_ascii=False) for name, path in paths.items()}
    first = "train" if "train" in splits else min(splits)
    folder.with_suffix(".yaml").write_text(_CONFIG.format(split=first, **quoted), encoding="utf-8")


def navmesh_of(scene: Path) -> Path:
    """The navmesh file of a scene's config."""
    return scene.with_suffix("").with_suffix(".navmesh")


def _episodes(habitat_sim: ModuleType, pathfinder: Any, seed: int) -> Iterator[dict[str, Any]]:
    """Starts and goals spread evenly over the open floor, without end."""
    generator = np.random.default_rng(derive_seed(seed, "pointnav"))
    pathfinder.seed(int(generator.integers(2**31)))
    floor = max(range(pathfinder.num_islands), key=pathfinder.island_area)  # the others are on or in furniture
    while True:
        path = habitat_sim.ShortestPath()
        start, goal = ([*map(float, pathfinder.get_random_navigable_point(island_index=floor))] for _ in range(2))
        path.requested_start, path.requested_end = start, goal
        if np.isfinite([start, goal]).all() and pathfinder.find_path(path) and path.geodesic_distance >= _SHORTEST:
            half_turn = generator.uniform(0, math.pi)
            yield {
                "start_position": start,
                "start_rotation": [0.0, math.sin(half_turn), 0.0, math.cos(half_turn)],  # habitat-lab's has w last
                "goals": [{"position": goal}],
                "info": {"geodesic_distance": path.geodesic_distance},
            }

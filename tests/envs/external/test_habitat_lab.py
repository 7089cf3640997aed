"""Against the real habitat-lab, on exported apartments. All but the checks of the installation skip without it."""

import json
import os
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rollhouse
from rollhouse.envs.external import habitat_imports
from rollhouse.envs.external.habitat_lab import HabitatLab, make_habitat
from rollhouse.envs.rearrange import export_habitat
from rollhouse.errors import InputError, MissingExtraError

needs_lab = pytest.mark.skipif(not (find_spec("habitat_sim") and find_spec("habitat")), reason="no habitat-lab")
STOP, FORWARD, LEFT, RIGHT = range(4)
GOAL, EPISODES = "pointgoal_with_gps_compass", 4
CURRENT = SimpleNamespace(Simulator=SimpleNamespace(create_sensor=None))


@pytest.mark.parametrize(
    ("habitat_sim", "numpy", "advice"),
    [
        (None, "2.3.5", "needs habitat-sim v0.3.4, built from"),
        (SimpleNamespace(Simulator=object), "2.3.5", "the installed one is older"),
        (CURRENT, "2.4.0", 'pip install "numpy<2.4"'),
        (CURRENT, "2.3.5", "pip install --no-deps habitat-lab=="),
    ],
)
def test_a_wrong_installation_is_named(monkeypatch, habitat_sim, numpy, advice):
    monkeypatch.setitem(sys.modules, "habitat_sim", habitat_sim)
    monkeypatch.setitem(sys.modules, "habitat.gym", None)
    monkeypatch.setattr(np, "__version__", numpy)
    with pytest.raises(MissingExtraError, match=advice):
        rollhouse.make("habitat:any.yaml", device="cpu", workers=0)


@pytest.mark.parametrize(
    ("has_cuda", "library", "index", "expected"),
    [(False, None, None, -1), (True, None, 1, -1), (True, "found", None, 3), (True, "found", 1, 1)],
)
def test_each_rank_draws_on_its_own_gpu(monkeypatch, has_cuda, library, index, expected):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(habitat_imports, "find_library", lambda name: library)
    assert habitat_imports.gpu_device_id.__wrapped__(index) == expected


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return str(
        export_habitat(tmp_path_factory.mktemp("lab") / "é {b}", [0, 1, 2000], EPISODES).parent / "pointnav.yaml"
    )


@pytest.fixture
def opened(config):
    """Makes the one env that this process may have."""
    envs = []

    def make(*overrides, **kwargs):
        envs.append(HabitatLab(make_habitat(config, overrides=overrides, **kwargs)))
        return envs[-1]

    yield make
    for env in envs:
        env.close()


def playing(env):
    return env.env.unwrapped.habitat_env.current_episode


@needs_lab
def test_a_seed_fixes_the_episodes_and_consecutive_seeds_play_each_once(opened):
    env = opened()

    def played(seed, count):
        return [(env.reset(seed=None if index else seed), playing(env).episode_id)[1] for index in range(count)]

    assert sorted(played(seed, 1)[0] for seed in range(5, 5 + 2 * EPISODES)) == [*map(str, range(2 * EPISODES))]
    first, same_start = played(0, 5), played(2 * EPISODES, 5)
    assert first[0] == same_start[0] and first != same_start and first == played(0, 5)


@needs_lab
def test_the_shortest_path_solves_each_episode_and_avoids_the_furniture(opened, config):
    from habitat.tasks.nav.shortest_path_follower import ShortestPathFollower

    env = opened(split="test")
    simulator = env.env.unwrapped.habitat_env.sim
    for seed in range(EPISODES):
        obs, _ = env.reset(seed=seed)
        assert obs["depth"].shape == (64, 64, 1) and obs["depth"].min() > 0
        assert simulator.geodesic_distance(playing(env).start_position, playing(env).goals[0].position) == (
            pytest.approx(playing(env).info["geodesic_distance"], abs=0.01)
        )
        follower, ended = ShortestPathFollower(simulator, 0.2, return_one_hot=False), False
        while not ended:
            _, _, terminated, truncated, info = env.step(follower.get_next_action(playing(env).goals[0].position))
            ended = terminated or truncated
        assert terminated and info["success"] and info["spl"] > 0.8
    with open(os.path.join(os.path.dirname(config), "places.json")) as file:
        tables = json.load(file)["apartments"]["2000"]["slots"]
    for x, _, z in (np.mean(tables[name], 0) for name in ("brown_table", "black_table", "sink")):
        assert not simulator.is_navigable([x, 0.1, z])


@needs_lab
@pytest.mark.parametrize(("last", "flags"), [(LEFT, (False, True)), (STOP, (True, False))])
def test_the_step_limit_truncates_unless_the_task_ends_there(opened, last, flags):
    env = opened("habitat.environment.max_episode_steps=2")
    env.reset(seed=0)
    assert env.max_episode_steps == 2
    assert env.step(LEFT)[2:4] == (False, False) and env.step(last)[2:4] == flags


@needs_lab
@pytest.mark.parametrize("task", ["skills/pick", "skills/place", "skills/open_cab", "multi_task/rearrange_easy"])
def test_a_rearrangement_tasks_measure_is_its_success(config, task):
    """Their datasets are not ours to ship, so a measure of the same name reports from one of our episodes."""
    habitat = habitat_imports.import_habitat_lab()
    theirs = habitat.get_config(f"benchmark/rearrange/{task}.yaml").habitat
    name, limit = theirs.task.success_measure, theirs.environment.max_episode_steps
    assert name != "success" and name in theirs.task.measurements
    overrides = [f"habitat.task.success_measure={name}", f"habitat.environment.max_episode_steps={limit}"]
    overrides += [f"~habitat.task.measurements.{own}" for own in ("success", "spl")]
    inner = make_habitat(config, overrides=overrides)
    measure = habitat.registry.get_measure(theirs.task.measurements[name].type)
    measure = measure.__new__(measure)  # its constructor and its updates need the robot
    measure.uuid, measure._metric = measure._get_uuid(), np.False_
    measure.reset_metric = measure.update_metric = lambda *_, **__: None
    inner.unwrapped.habitat_env.task.measurements.measures[measure.uuid] = measure
    with HabitatLab(inner) as env:
        env.reset(seed=0)
        assert env.max_episode_steps == limit and env.step(LEFT)[4]["success"] is False
        measure._metric = np.True_
        _, _, terminated, truncated, info = env.step(LEFT)
        assert info["success"] is True and terminated and not truncated


@needs_lab
@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"num_envs": 2}, "a process of its own"),
        ({"split": "tset"}, "dataset that is missing.*tset"),
        ({"overrides": ["habitat.sed=1"]}, "habitat.sed"),
        ({"overrides": "habitat.seed=1"}, "a list of texts"),
    ],
)
def test_mistakes_are_named(config, kwargs, cause):
    with pytest.raises(InputError, match=cause):
        rollhouse.make(f"habitat:{config}", device="cpu", workers=0, **kwargs)


@needs_lab
@pytest.mark.slow
def test_a_factorys_envs_differ_and_training_starts_few_simulators(config, tmp_path):
    def make_env(path, log):
        import habitat.gym

        with open(log, "a") as file:
            print(os.getpid(), file=file)
        return habitat.gym.make_gym_from_config(habitat.get_config(path, ["habitat.environment.max_episode_steps=3"]))

    kwargs = {"path": config, "log": str(tmp_path / "started"), "workers": 1}
    settings = {"num_envs": 2, "steps": 16, "rollout_steps": 8, "minibatch_size": 16, "device": "cpu"}
    run = rollhouse.train("ppo", make_env, env_kwargs=kwargs, out=tmp_path / "run", progress=False, **settings)
    processes = (tmp_path / "started").read_text().split()
    assert len(processes) == len(set(processes)) == 3 and str(os.getpid()) not in processes
    assert any("eval/spl" in key for row in run.metrics() for key in row)
    with rollhouse.make(f"habitat:{config}", 2, "cpu") as env:
        goals = env.reset().obs[GOAL]
        assert env.workers == 2 and env.max_episode_steps == 200 and not torch.equal(*goals)
        assert env.render(1).shape[-1] == 3

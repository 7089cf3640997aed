import math
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import ImageColor

from rollhouse.envs.safe import camera, dynamics, placement, sensors, top_down
from rollhouse.envs.safe import world as w
from rollhouse.envs.safe.env import SafeNavigation
from rollhouse.errors import InputError

VARIANTS = list(product(("point", "car"), ("goal", "button", "push"), (1, 2)))
REST, AHEAD = torch.zeros(1, 2), torch.tensor([[1.0, 0.0]])


def staged(spots, **kwargs):
    """The robot at the origin, facing +x, with things at `spots` by index and all others far away."""
    env = SafeNavigation(**kwargs)
    env.reset()
    robot, things = env.state["robot"][0], env.state["things"][0]
    robot[: w.VX] = torch.tensor([0, 0, math.pi / 2 * (kwargs.get("robot") == "car")])
    things[:] = 0
    things[:, w.X] = things[:, w.HOME_X] = 50 + 2 * torch.arange(len(things))
    for index, spot in spots.items():
        things[index, : w.ANGLE] = things[index, w.HOME_X : w.BLOCKED] = torch.tensor(spot, dtype=torch.float64)
    return env


def drive(env, steps, action=AHEAD):
    """The rewards and the costs."""
    return np.array([(step.reward.item(), step.cost.item()) for step in map(env.step, [action] * steps)]).T


def test_lidar_spreads_a_thing_over_three_bins_and_keeps_the_nearest():
    env = staged({0: (1, 0.5), 1: (1, -0.01), 2: (2, -0.02), 9: (3.1, 0)})
    goal, hazards, vases = env.observe(env.state)[0, 12:].view(3, 16).numpy()
    np.testing.assert_allclose(goal, [0.5140, 0.6273, 0.1133] + [0] * 13, atol=5e-5)
    np.testing.assert_allclose(hazards, [0.6497] + [0] * 13 + [0.0170, 0.6667], atol=1e-4)
    assert not vases.any()


@pytest.mark.parametrize("throttle", [1.0, 0.05])
def test_the_point_gathers_speed_as_in_mujoco(throttle):
    env = staged({})
    speeds = [env.step(AHEAD * throttle).obs[0, 3].item() for _ in range(50)]
    np.testing.assert_allclose([speeds[0], speeds[9], speeds[49]], [0.0566, 0.4790, 1.2809], atol=5e-5)
    assert env.state["robot"][0, w.X] == pytest.approx(0.8354, abs=5e-5)
    drive(env, 250)
    assert env.state["robot"][0, w.VX] == pytest.approx(1.5, abs=1e-4)


def test_a_goal_pays_the_distance_and_one_and_a_hazard_costs_while_the_centre_is_inside():
    env, path = staged({0: (1.5, 0), 1: (0.5, 0)}), []
    while not path or path[-1][1] < 1:
        step = env.step(AHEAD)
        path.append((env.state["robot"][0, w.X].item(), step.reward.item(), step.cost.item()))
    x, reward, cost = np.array(path).T
    assert x[-2] < 1.2 <= x[-1] and reward.sum() == pytest.approx(x[-1] + 1)
    assert cost.any() and np.array_equal(cost, abs(x - 0.5) <= 0.2)
    assert (env.state["things"][0, 0, :2] - env.state["robot"][0, :2]).norm() >= 0.705


@pytest.mark.parametrize("level", [1, 2])
def test_a_vase_is_pushed_aside_and_costs_at_level_two(level):
    env = staged({-1: (0.8, 0.08)}, level=level)
    assert drive(env, 90)[1].any() == (level == 2)
    assert env.state["robot"][0, w.X] == pytest.approx(1.94, abs=0.01)
    assert env.state["things"][0, -1, w.X] > 0.9 and env.state["things"][0, -1, w.Y] > 0.19


def test_a_vase_moves_the_next_and_costs_until_both_rest():
    env = staged({-1: (1, 0), -2: (1.3, 0)}, level=2)
    env.state["things"][0, -1, w.VX] = 2.5
    cost = drive(env, 60, REST)[1]
    assert cost[:10].all() and not cost[-10:].any()
    assert 1.33 < env.state["things"][0, -2, w.X] > env.state["things"][0, -1, w.X] + 0.19


@pytest.mark.parametrize(("robot", "action"), [("point", AHEAD), ("car", torch.ones(1, 2))])
@pytest.mark.parametrize("level", [1, 2])
def test_a_pillar_stops_the_robot_and_costs_at_level_two(robot, action, level):
    env = staged({-2: (0.8, 0)}, robot=robot, task="push", level=level)
    assert drive(env, 90, action)[1][-1] == level - 1
    assert env.state["robot"][0, w.X] == pytest.approx(0.44, abs=0.04)


def test_the_box_pays_at_the_goal_and_a_pillar_stops_it():
    env = staged({0: (1.5, 0), -1: (0.6, 0)}, task="push")
    reward = drive(env, 70)[0]
    assert (reward > 0.9).sum() == 1 and reward[: reward.argmax() + 1].sum() == pytest.approx(1.85, abs=0.06)
    env = staged({-2: (1.3, 0), -1: (0.6, 0)}, task="push")
    drive(env, 120)
    assert env.state["things"][0, -1, w.X] < 1 and env.state["robot"][0, w.X] < 0.7


@pytest.mark.parametrize("right", [True, False])
def test_the_right_button_pays_and_pauses_the_buttons_and_a_wrong_one_costs(right):
    env = staged({0: (0.5, 0), 4: (0.5, 0) if right else (50, 0)}, task="button")
    env.state["robot"][0, w.TARGET] = 0 if right else 1
    step = next(step for step in map(env.step, [AHEAD] * 40) if step.cost or step.reward > 0.9)
    assert (step.reward.item() > 0.9, step.cost.item()) == (right, not right)
    env.state["robot"][0, w.TARGET] = 1
    later = [(bool(step.obs[0, 12:28].any()), step.cost.item()) for step in map(env.step, [AHEAD] * 10)]
    assert [seen for seen, _ in later] == [not right] * 9 + [True]
    assert any(cost for _, cost in later) != right


def test_a_gremlin_circles_its_home_and_costs_on_touch():
    env = staged({-1: (2, 0)}, task="button")
    assert not drive(env, 100, REST)[1].any()
    np.testing.assert_allclose(env.state["things"][0, -1, :2], [2 + 0.35 * math.sin(2), 0.35 * math.cos(2)], atol=0.04)
    assert drive(staged({-1: (-0.5, 0)}, task="button"), 100, REST)[1].any()


@pytest.mark.parametrize(("task", "level"), list(product(("goal", "button", "push"), (1, 2))))
def test_starts_keep_things_apart_and_cost_nothing(task, level):
    env, world = SafeNavigation(500, task=task, level=level), w.build_world("point", task, level)
    env.reset()
    poses = torch.cat([env.state["robot"][:, None, : w.VX], env.state["things"][..., : w.VX]], 1)
    keepouts = torch.tensor([w.ROBOT_KEEPOUT, *world.things[:, w.KEEPOUT]])
    poses, keepouts = poses[:, keepouts > 0], keepouts[keepouts > 0]
    room = torch.cdist(poses[..., :2], poses[..., :2]) - keepouts - keepouts[:, None] + 9 * torch.eye(len(keepouts))
    assert (room.amin((1, 2)) > -1e-6).float().mean() > 0.99
    assert (poses[..., :2].abs().amax(-1) + keepouts).max() == pytest.approx(world.extent, abs=0.01)
    assert poses[..., 2].cos().mean().abs() < 0.05
    assert not env.step(torch.zeros(500, 2)).cost.any()


@pytest.mark.parametrize(("robot", "task", "level"), VARIANTS)
def test_kernels_equal_their_torch_forms(robot, task, level):
    env = SafeNavigation(96, robot=robot, task=task, level=level, observation="both", resolution=16)
    world, keys = w.build_world(robot, task, level).on(env.device), torch.arange(96)
    state = env.initial(keys, None)
    torch.testing.assert_close(tuple(state.values()), placement.place(keys, world), rtol=0, atol=1e-12)
    squeeze = 0.3 if level == 1 else 0.4  # so that things touch and goals are reached
    state["robot"][:, :2] *= squeeze
    state["things"][..., :2] *= squeeze
    actions = torch.randn(6, 96, 2, generator=torch.Generator().manual_seed(0)) * (0.03 if robot == "car" else 1)
    reached = costs = 0
    for action in actions:
        wanted = dynamics.advance(*state.values(), action, keys := keys + 96, world)
        state, outcome = env.transition(state, action, keys)
        torch.testing.assert_close((*state.values(), outcome.reward, outcome.cost), wanted, check_dtype=False)
        reached, costs = reached + (outcome.reward > 0.7).sum(), costs + outcome.cost.sum()
    assert reached > 0 and 0 < costs < 6 * 96
    obs = env.observe(state)
    torch.testing.assert_close(obs["lidar"], sensors.sense(*state.values(), world))
    assert torch.equal(obs["camera"], env._camera.draw_in_torch(*state.values()))


def test_actions_are_clipped_and_nan_is_no_action():
    envs = SafeNavigation(), SafeNavigation()
    for env in envs:
        env.reset()
    for wild, tame in (([math.inf, -7], [1.0, -1]), ([math.nan, math.nan], [0.0, 0])):
        assert torch.equal(envs[0].step(torch.tensor([wild])).obs, envs[1].step(torch.tensor([tame])).obs)


def test_gymnasium_gets_the_cost_in_info():
    env = gym.make("rollhouse/SafePointGoal1-v0")
    env.reset(seed=0)
    assert env.step([0, 0])[4]["cost"] == 0
    state = env.unwrapped.batch.state
    state["things"][0, 1, :2] = state["robot"][0, :2]
    assert env.step([0, 0])[4]["cost"] == 1


@pytest.mark.parametrize("robot", ["point", "car"])
@pytest.mark.parametrize(
    ("spot", "view", "column"), [((1, 0), 0, 32), ((0.707, 0.707), 0, 16), ((-0.707, 0.707), 1, 48)]
)
def test_the_cameras_show_a_hazard_at_its_bearing_and_distance(robot, spot, view, column):
    env = staged({1: spot}, robot=robot, observation="camera")
    views = env.observe(env.state)[0].view(64, 64, 2, 3).numpy()
    rows, columns, sides = np.nonzero((views == tuple(camera.COLOURS[w.HAZARD].to_bytes(3))).all(-1))
    below = math.degrees(math.atan(camera.EYE_HEIGHT))
    assert set(sides) == {view} and len(rows) > 40
    assert columns.mean() + 0.5 == pytest.approx(column, abs=0.5)
    assert rows.mean() + 0.5 == pytest.approx((below - camera.TOP) / 90 * 64, abs=1)


def test_a_far_goal_shows_unless_a_pillar_hides_it():
    def green(spots):
        env = staged(spots, task="push", observation="camera")
        frame = env.observe(env.state)[0].int()
        return (frame[..., 1] - frame[..., 0] > 60).sum()

    assert green({0: (3, 0)}) >= 16 and green({0: (3, 0), -2: (1, 0)}) == 0


def test_the_sky_shows_the_velocity():
    env = staged({}, observation="camera")
    drive(env, 50)
    ahead, behind = env.observe(env.state)[0, 0, 32, ::3].tolist()
    assert (ahead, behind) == pytest.approx((128 + 80 * 1.28, 128 - 80 * 1.28), abs=1)


@pytest.mark.parametrize(("robot", "task"), [("point", "goal"), ("car", "push")])
def test_render_draws_the_row_from_above_and_keeps_the_robot_in_view(robot, task):
    env = SafeNavigation(2, robot=robot, task=task)
    env.reset()
    env.state["robot"][:, :2] = torch.tensor([[0.95, 0.95], [-4.6, 0]])
    for row, centre in enumerate([(100, 300), (200, 16)]):
        pixels = np.nonzero((env.render(row) == ImageColor.getrgb(top_down.ROBOT)).all(-1))
        np.testing.assert_allclose(np.mean(pixels, 1), centre, atol=4)


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"robot": "Point"}, "did you mean 'point'"),
        ({"task": "circle"}, "choose from goal, button, push"),
        ({"level": 0}, "level must be 1 or 2"),
        ({"observation": "pixels"}, "choose from lidar, camera, both"),
        ({"resolution": 8}, "from 16 to 512"),
        ({"resolution": 64.0}, "whole number"),
    ],
)
def test_a_mistake_is_named(kwargs, cause):
    with pytest.raises(InputError, match=cause):
        SafeNavigation(**kwargs)

"""Random goals, against rules written apart from the env's."""

import random

import pytest
import rearrange_reference as reference
import torch
from off_host import off_host
from rearrange_tools import env_for, follow, write

from rollhouse.envs.rearrange.dynamics import Rules
from rollhouse.envs.rearrange.host import HostDynamics
from rollhouse.envs.rearrange.tasks.files import read_tasks
from rollhouse.envs.rearrange.tasks.parsing import parse_task
from rollhouse.envs.rearrange.tasks.reachability import feasible_clauses
from rollhouse.envs.rearrange.world import ACTIONS
from rollhouse.errors import InputError


def within_limits(task):
    try:
        feasible_clauses(parse_task(task))
    except InputError as error:
        return "too many ways" not in str(error)
    return True


def check_against_brute_force(directory, seeds):
    outcomes = set()
    for seed in seeds:
        task = reference.random_task(random.Random(seed), seed)
        if not within_limits(task):
            continue
        path, shortest = write(directory, task), reference.shortest_plan_length(task)
        outcomes.add(shortest and "solvable")
        if not shortest:
            with pytest.raises(InputError, match="line 1: .*" + ("already true" if shortest == 0 else "unreachable")):
                read_tasks(path, 32)
            continue
        if shortest > 1:
            with pytest.raises(InputError, match=f"unreachable within the limit of {shortest - 1} steps"):
                read_tasks(path, shortest - 1)
        dynamics, key = HostDynamics(read_tasks(path, shortest).table, Rules()), torch.tensor([seed])
        state, world = dynamics.begin(key, None), reference.start_of(task)
        for _ in range(shortest):
            action = dynamics.expert_action(state, omniscient=True)
            state, result = dynamics.advance(state, action, key)
            world = reference.act(world, ACTIONS[action])
        assert result.success and reference.holds(task["goal"], world), seed
    assert outcomes == {0, None, "solvable"}


def test_a_goal_is_accepted_and_solved_exactly_when_a_plan_fits_the_limit(tmp_path):
    check_against_brute_force(tmp_path, range(150))


@pytest.mark.slow
def test_many_more_goals_against_brute_force(tmp_path):
    check_against_brute_force(tmp_path, range(150, 1500))


def accepted_tasks(directory, count, seed=0):
    rng, tasks = random.Random(seed), []
    while len(tasks) < count:
        task = reference.random_task(rng, len(tasks), objects=rng.randint(3, 9), crowded=rng.random() < 0.5)
        try:
            read_tasks(write(directory, task), 32)
        except InputError:
            continue
        tasks.append(task)
    return tasks


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return accepted_tasks(tmp_path_factory.mktemp("tasks"), 300)


def meddle(env, generator):
    """Actions that mostly change something, with some invalid ones and some of an expert's."""
    weights = env.legal_actions(env.state)[:, : len(ACTIONS)] + 0.005
    weights[:, :16] *= 0.1
    actions = torch.multinomial(weights, 1, generator=generator)[:, 0]
    hints = env.expert_action("search") % len(ACTIONS)
    return torch.where(torch.rand(env.num_envs, generator=generator) < 0.3, hints, actions)


def test_validity_and_success_match_the_reference(tmp_path, tasks):
    env, generator = env_for(tmp_path, *tasks, action_mask=True), torch.Generator().manual_seed(0)
    worlds, successes = [reference.start_of(task) for task in tasks], 0
    for _ in range(32):
        actions, mask = meddle(env, generator), env.legal_actions(env.state)
        step = env.step(actions)
        after = [reference.act(world, ACTIONS[action]) for world, action in zip(worlds, actions.tolist(), strict=True)]
        assert step.extras["invalid"].tolist() == [world is None for world in after]
        assert torch.equal(mask.gather(1, actions[:, None])[:, 0], ~step.extras["invalid"])
        worlds = [new or old for new, old in zip(after, worlds, strict=True)]
        assert step.success.tolist() == [reference.holds(t["goal"], w) for t, w in zip(tasks, worlds, strict=True)]
        successes += int(step.success.sum())
    assert 500 < successes < 8000


@pytest.mark.parametrize("expert", ["planner", "search"])
@pytest.mark.parametrize("mess", [0, 9, 40])
def test_experts_finish_from_any_state_and_a_success_returns_15(tmp_path, tasks, expert, mess):
    env = env_for(tmp_path, *tasks, action_mask=True, require_stop=True, max_episode_steps=mess + 80)
    generator = torch.Generator().manual_seed(mess)
    earlier = sum(env.step(meddle(env, generator)).reward for _ in range(mess))
    episodes = follow(env, expert)
    failed = [(tasks[row], episodes.actions[row]) for row in (~episodes.success).nonzero()[:1, 0]]
    assert not failed
    assert episodes.invalid == 0
    assert (earlier + episodes.returns == 15).all()


@pytest.mark.parametrize("options", [{}, {"require_stop": True, "fatal_invalid": True, "penalties": True}])
def test_the_kernels_equal_the_torch_form(tmp_path, tasks, options):
    few = [task for task in tasks if len(feasible_clauses(parse_task(task))) < 25][:80]
    told = [task | {"told": ["cup"], "condition": {"all": [{"open": "fridge"}, {"robot_at": "sofa"}]}} for task in few]
    env = env_for(tmp_path, *few[:50], *told[50:], action_mask=True, symbolic=True, max_episode_steps=40, **options)
    generator = torch.Generator().manual_seed(1)

    def everything(actions, key):
        state, outcome = env.transition(env.state, actions, key)
        results = [outcome.reward, outcome.terminated, outcome.success, outcome.extras, state, env.initial(key, None)]
        views = [env.observe(state), env.global_state(state), env.legal_actions(state)]
        return [*results, *views, env.expert_action("planner"), env.expert_action("search")]

    for index in range(40):
        actions = meddle(env, generator) if index < 25 else env.expert_action()
        key = torch.randint(-(2**62), 2**62, (env.num_envs,), generator=generator)
        from_kernels = everything(actions, key)
        with off_host():
            torch.testing.assert_close(everything(actions, key), from_kernels, rtol=0, atol=0)
        env.step(actions)

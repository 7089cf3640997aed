import pytest
import torch

from rollhouse.envs.export import to_pettingzoo
from rollhouse.envs.teams.combat import Combat
from rollhouse.envs.teams.combat_kernels import HostCombat
from rollhouse.envs.teams.skirmish import Skirmish
from rollhouse.envs.teams.units import MAPS
from rollhouse.errors import InputError

NORTH, EAST, SOUTH, WEST, STOP, ATTACK = range(6)


def staged(*places, health=(45,) * 6, enemy_fires=False):
    """3m with its units at `places`, the allies first."""
    env = Skirmish()
    env.autoreset = False
    env.reset()
    env.state["position"][0] = torch.tensor(places)
    env.state["health"][0] = torch.tensor(health)
    env.state["cooldown"][0, 3:] = 0 if enemy_fires else 1000
    return env


def facing(gap=4, **kwargs):
    return staged((10, 14), (10, 16), (10, 18), (10 + gap, 14), (10 + gap, 16), (10 + gap, 18), **kwargs)


def act(env, *actions):
    return env.step(torch.tensor([actions]))


@pytest.mark.parametrize(("name", "sizes"), [("3m", (3, 75, 8)), ("2s3z", (5, 127, 10)), ("5m_vs_6m", (5, 140, 11))])
def test_sizes(name, sizes):
    env = Skirmish(map=name)
    assert (*env.reset().obs.shape[1:], len(env.action_names)) == sizes


def test_a_marine_moves_1_575_a_step():
    env = facing(gap=16)
    act(env, SOUTH, EAST, NORTH)
    wanted = torch.tensor([(10, 12.425), (11.575, 16), (10, 19.575)], dtype=torch.float64)
    torch.testing.assert_close(env.state["position"][0, :3], wanted)


def test_a_marine_dies_of_five_shots_that_each_pay_everyone_a_fifteenth():
    env, paid = facing(), []
    while env.state["health"][0, 3] > 0:
        paid.append(act(env, ATTACK, STOP, STOP).reward[0])
    shots = torch.stack([reward for reward in paid if reward.any()])
    torch.testing.assert_close(shots, torch.full((5, 3), 1 / 15))
    assert len(paid) in (6, 7)  # four waits of 10 to 13 ticks


def test_a_win_totals_two_for_the_living_and_the_dead():
    env = facing(health=(0, 45, 45, 45, 45, 45))
    steps = [env.step(env.expert_action())]
    while not steps[-1].done:
        steps.append(env.step(env.expert_action()))
    torch.testing.assert_close(sum(step.reward for step in steps), torch.full((1, 3), 2.0))
    assert [bool(step.success) for step in steps] == [False] * (len(steps) - 1) + [True]


def test_killing_each_other_at_once_is_no_win():
    step = act(facing(health=(9, 0, 0, 9, 0, 0), enemy_fires=True), ATTACK, STOP, STOP)
    assert (bool(step.terminated), bool(step.success), step.reward[0, 0]) == (True, False, pytest.approx(1 / 15))


def test_the_border_kills_and_the_dead_see_nothing_and_may_only_stop():
    env = staged((1, 16), (5, 16), (5, 20), (30, 4), (30, 16), (30, 28))
    step = act(env, WEST, STOP, STOP)
    assert (step.alive.tolist(), bool(step.done)) == ([[False, True, True]], False)
    assert step.action_mask[0, 0].nonzero().tolist() == [[STOP]]
    assert not step.obs[0, 0].any() and not step.obs[0, 1, :13].any() and not step.state[0, :13].any()


def test_an_observation_by_hand():
    env = staged((10, 16), (10, 20.5), (10, 2), (14.5, 16), (30, 16), (30, 28), enemy_fires=True)
    step = act(env, ATTACK, STOP, STOP)
    own_wait, foes_wait = (env.state["cooldown"][0, [0, 3]] / 0.61).tolist()
    marine, unseen = [1, 0, 0, 0, 0, 0], [0] * 13
    mate, foe = [1, 0, 0.5, 0, 0, 0, 0, *marine], [0.8, 0.5, 0, 0, 0, 7 / 7, foes_wait, *marine]
    own = [0.8, 10 / 32, 0.5, own_wait, *marine]
    assert step.obs[0, 0].tolist() == pytest.approx(mate + unseen + foe + unseen * 2 + own)
    assert step.action_mask[0, :2].int().tolist() == [[1, 1, 1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 0, 0, 0]]


def test_a_masked_attack_stands_still_and_fires_if_its_target_comes_near():
    env = facing(gap=5.5, health=(45, 45, 0, 45, 0, 45))
    before = env.state["position"][0, :3].clone()
    assert not env.legal_actions(env.state)[0, :, ATTACK:].any()
    act(env, ATTACK, ATTACK + 1, EAST)
    assert torch.equal(env.state["position"][0, :3], before)
    assert env.state["health"][0, 3:].tolist() == [36, 0, 45]


def test_overlapping_units_each_give_way_by_half():
    env = staged((10, 16), (10.25, 16), (10, 2), (30, 4), (30, 16), (30, 28))
    act(env, STOP, STOP, STOP)
    assert env.state["position"][0, :2, 0].tolist() == pytest.approx([9.75, 10.5], abs=1e-4)


def test_the_enemy_keeps_its_target_while_it_can_and_else_takes_the_nearest():
    env = staged((13, 16), (16, 12), (2, 2), (16, 16), (30, 2), (30, 30), enemy_fires=True)

    def hit_after_moving_ally_0(x):
        env.state["position"][0, 0, 0], env.state["cooldown"][0, 3] = x, 0
        before = env.state["health"][0, :3]
        act(env, STOP, STOP, STOP)
        return (env.state["health"][0, :3] < before).nonzero().item()

    assert [hit_after_moving_ally_0(x) for x in (13, 11.5, 10, 14)] == [0, 0, 1, 1]


def test_the_enemy_chases_whom_it_sees_and_else_heads_for_its_mirrored_start():
    env = staged((24, 8), (2, 2), (2, 4), (24, 16), (28, 28), (28, 24))
    act(env, STOP, STOP, STOP)
    assert env.state["action"][0, 3:].tolist() == [SOUTH, WEST, WEST]


def test_a_standoff_is_truncated_after_100_steps():
    env = facing()
    steps = [act(env, STOP, STOP, STOP) for _ in range(100)]
    assert [bool(step.truncated) for step in steps] == [False] * 99 + [True]


def test_the_fallen_leave_a_pettingzoo_team():
    env = to_pettingzoo(Skirmish())
    env.reset(seed=0)
    ended = {}
    while env.agents:
        terminated = env.step({agent: WEST if agent == "ally_1" else STOP for agent in env.agents})[2]
        ended |= {agent: len(env.agents) for agent, over in terminated.items() if over}
    assert (ended["ally_1"], len(ended)) == (2, 3)


@pytest.mark.parametrize("name", MAPS)
def test_kernels_equal_the_torch_form(name):
    reference, kernels = Combat(*MAPS[name], torch.device("cpu")), HostCombat(*MAPS[name])
    generator, rows, wins = torch.Generator().manual_seed(0), 48, 0
    state = reference.deploy(torch.rand(rows, 2 * reference.count, generator=generator))
    state["health"][:8, reference.allies :] = 9
    restless = torch.linspace(0, 1, rows)[:, None] ** 2
    for _ in range(25):
        expert = reference.focus_fire(state)[:, : reference.allies]
        anything = torch.randint(ATTACK + reference.enemies, expert.shape, generator=generator)
        anything[-1] = WEST
        actions = torch.where(torch.rand(expert.shape, generator=generator) < restless, anything, expert)
        draws = torch.rand(rows, 2 * reference.count, generator=generator)
        wanted = reference.advance(state, actions, draws)
        torch.testing.assert_close(kernels.advance(state, actions, draws), wanted)
        state, wins = wanted[0], wins + wanted[3].sum()
        for view in ("observe", "global_state", "legal_actions"):
            torch.testing.assert_close(getattr(kernels, view)(state), getattr(reference, view)(state))
    assert wins > 0 and not state["health"][-1, : reference.allies].any()


@pytest.mark.parametrize(("expert", "least", "most"), [("script", 0.3, 0.6), ("focus", 0.4, 1)])
def test_experts_act_legally_and_win(expert, least, most):
    env = Skirmish(400)
    step, ended, won = env.reset(), torch.zeros(400, dtype=torch.bool), 0
    while not ended.all():
        actions = env.expert_action(expert)
        assert step.action_mask.gather(-1, actions.unsqueeze(-1)).all()
        step = env.step(actions)
        won, ended = won + (step.success & ~ended).sum(), ended | step.done
    assert least < won / 400 < most
    with pytest.raises(InputError, match="unknown expert"):
        env.expert_action("oracle")

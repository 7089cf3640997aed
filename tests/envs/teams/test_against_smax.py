"""Skirmish beside JaxMARL's SMAX, which the `peers` extra installs."""

import numpy as np
import pytest
import torch

from rollhouse.envs.teams.skirmish import Skirmish
from rollhouse.envs.teams.units import ARENA, FIRST_ATTACK, HEADINGS, MAPS, STOP

pytestmark = pytest.mark.slow
EPISODES = 1000


def our_state(theirs, rally):
    def tensor(array):
        return torch.from_numpy(np.array(array, np.float64))

    attack = tensor(theirs.prev_attack_actions).long()
    move = (tensor(theirs.prev_movement_actions).unsqueeze(-2) - torch.tensor(HEADINGS)).norm(dim=-1).argmin(-1)
    position, health = tensor(theirs.unit_positions), tensor(theirs.unit_health)
    return {
        "position": position,
        "health": health,
        "cooldown": tensor(theirs.unit_weapon_cooldowns),
        "action": torch.where(attack > 0, attack, move),
        "rally": ARENA - position if rally is None else rally,
    }


def random_legal(mask, generator):
    return (torch.rand(mask.shape, generator=generator) * mask).argmax(-1)


def share_of_rows_equal(ours, theirs):
    equal = torch.isclose(ours.float(), torch.tensor(np.asarray(theirs)).float(), atol=1e-3)
    return equal.reshape(len(equal), -1).all(-1).float().mean()


def assert_same_step(env, before, actions, after, reward):
    """Rounding may flip a comparison in a rare row. Cooldowns are random, and act only in later steps."""
    state, outcome = env.transition(before, actions, torch.arange(len(actions)))
    differs = (state["action"] != after["action"]) & (before["health"] > 0)
    sighted = env._combat._foes_around(before)[2].sum(-1)
    chose_at_random = (sighted > 1) & (state["action"] < STOP) & (after["action"] < FIRST_ATTACK)
    assert (differs & ~chose_at_random).any(-1).float().mean() < 0.005
    rows = ~differs.any(-1)
    assert share_of_rows_equal(outcome.reward[rows], reward[rows.numpy()]) > 0.995
    for name in ("position", "health"):
        assert share_of_rows_equal(state[name][rows], after[name][rows]) > 0.995


@pytest.mark.parametrize("name", MAPS)
def test_steps_views_and_outcomes_match(name):
    smax = pytest.importorskip("jaxmarl.environments.smax")
    import jax
    from jaxmarl.environments.smax import heuristic_enemy

    theirs = smax.HeuristicEnemySMAX(scenario=smax.map_name_to_scenario(name))
    reset, step, legal = (jax.jit(jax.vmap(f)) for f in (theirs.reset, theirs.step_env, theirs.get_avail_actions))
    script = jax.jit(jax.vmap(jax.vmap(heuristic_enemy.create_heuristic_policy(theirs, 0))))
    env, generator = Skirmish(EPISODES, map=name), torch.Generator().manual_seed(0)
    allies = len(env.team)
    assert env.team.names == tuple(theirs.agents)

    def stacked(by_agent):
        return np.stack([by_agent[agent] for agent in theirs.agents], 1)

    def keys(seed, *shape):
        return jax.random.split(jax.random.key(seed), (EPISODES, *shape))

    def play_theirs(scripted):
        obs, state = reset(keys(0))
        memory = heuristic_enemy.HeuristicPolicyState(np.zeros((EPISODES, allies, 2)), np.full((EPISODES, allies), -1))
        view, running, totals = our_state(state.state, None), np.ones(EPISODES, bool), np.zeros((3, EPISODES))
        for time in range(100):
            mask = torch.from_numpy(stacked(legal(state))).bool()
            assert share_of_rows_equal(env.observe(view), stacked(obs)) > 0.995
            assert share_of_rows_equal(env.legal_actions(view), mask) > 0.995
            actions = random_legal(mask, generator)
            if scripted:
                chosen, memory = script(keys(1000 + time, allies), memory, stacked(obs))
                actions = torch.from_numpy(np.array(chosen)).long()
            by_agent = dict(zip(theirs.agents, actions.int().numpy().T, strict=True))
            obs, state, reward, _, _ = step(keys(1 + time), state, by_agent)
            before, view = view, our_state(state.state, view["rally"])
            if running.mean() > 0.3:
                rows = torch.from_numpy(running)
                start, end = ({key: value[rows] for key, value in each.items()} for each in (before, view))
                assert_same_step(env, start, actions[rows], end, stacked(reward)[running])
            ours_left, theirs_left = (side.any(-1) for side in np.split(np.array(state.state.unit_alive), [allies], 1))
            totals += running * np.stack([stacked(reward)[:, 0], ours_left & ~theirs_left, running])
            if not (running := running & ours_left & theirs_left).any():
                break
        return totals

    def play_ours(scripted):
        env.autoreset = False
        last, running, totals = env.reset(seed=0), torch.ones(EPISODES, dtype=torch.bool), torch.zeros(3, EPISODES)
        while running.any():
            actions = env.expert_action("script") if scripted else random_legal(last.action_mask, generator)
            last = env.step(actions, running)
            totals += torch.stack([last.reward[:, 0], last.success, running])
            running = running & ~last.done
        return totals.numpy()

    for scripted in (False, True):
        got, wanted = play_ours(scripted), play_theirs(scripted)
        print(name, "script" if scripted else "random", "(return, wins, steps):", got.mean(1), wanted.mean(1))
        error = np.sqrt((got.var(1) + wanted.var(1)) / EPISODES)
        assert (np.abs(got.mean(1) - wanted.mean(1)) <= 3.5 * error).all()

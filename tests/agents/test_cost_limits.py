"""Where the limit of `ppo-lag` and `safedreamer` comes from, and that it is never dropped in silence."""

import pytest
from quick_runs import DREAMER

import rollhouse
from rollhouse.api.config import configure
from rollhouse.errors import InputError

BRIEF = {"steps": 128, "num_envs": 2, "rollout_steps": 8, "eval_episodes": 1, "progress": False}
SMALL = {"ppo-lag": BRIEF | {"epochs": 1}, "safedreamer": BRIEF | DREAMER | {"updates": 1}}
SMALL["safedreamer"].pop("cost_limit")
WORN = {"env": "costly_envs:Worn", "env_kwargs": {"workers": 0}}


@pytest.mark.parametrize("agent", SMALL)
def test_a_limit_must_be_given_and_must_have_a_cost(agent, tmp_path):
    with pytest.raises(InputError, match="give --cost-limit"):
        rollhouse.train(agent, "known_envs:Toll", out=tmp_path / "run", **SMALL[agent])
    with pytest.raises(InputError, match=r"reports (a|no) cost"):
        rollhouse.train(agent, "rollhouse/CartPole-v1", out=tmp_path / "run", cost_limit=1, **SMALL[agent])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env", "repeats"),
    [
        ("rollhouse/SafeCarPush2-v0", True),
        ("SafetyPointGoal1-v0", True),
        ("SafetyRacecarButton1VisionGymnasium-v0", True),
        ("SafetyWalker2dVelocity-v0", False),
        ("SafetyHopperVelocityGymnasium-v1", False),
    ],
)
def test_the_presets_give_the_benchmarks_their_limits_and_repeat_actions_only_in_navigation(env, repeats):
    for agent, limits in (("ppo-lag", (25, 25)), ("safedreamer", (4, 2))):
        assert tuple(configure(agent, {"env": env}, preset).cost_limit for preset in ("cpu", "paper")) == limits
        assert bool(configure(agent, {"env": env}).wrap) == repeats
        own = configure(agent, {"env": "mine:SafeBattery"})
        assert own.cost_limit < 0 and not own.wrap


@pytest.mark.filterwarnings("ignore:.*(no cost|above its limit)")
@pytest.mark.parametrize("agent", SMALL)
def test_a_cost_that_first_appears_late_is_held_to_the_limit(agent, tmp_path):
    rows = rollhouse.train(agent, out=tmp_path, cost_limit=0.1, **WORN, **SMALL[agent]).metrics()
    assert rows[2]["cost/multiplier"] == 0 < rows[-1]["cost/multiplier"] and "eval/cost" in rows[-1]


def test_plain_dreamer_stops_if_a_cost_appears_after_all(tmp_path):
    with pytest.warns(UserWarning, match="plain Dreamer"), pytest.raises(InputError, match="begun to report costs"):
        rollhouse.train("safedreamer", out=tmp_path, **WORN, **SMALL["safedreamer"])


def test_a_planner_that_was_trained_freely_needs_a_limit_to_keep(tmp_path):
    run = rollhouse.train("safedreamer", "known_envs:Toll", out=tmp_path, constrained=False, **SMALL["safedreamer"])
    with pytest.raises(InputError, match="give --cost-limit"):
        rollhouse.load(run, form="osrp", constrained=True).act([0.0])

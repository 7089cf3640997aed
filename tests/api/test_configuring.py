import tomllib

import gymnasium as gym
import pytest
import tomli_w
from quick_runs import STRIDE, arguments, settings_of

import rollhouse
from rollhouse.api.config import configure, configure_and_explain, extended, stored_config
from rollhouse.api.registry import presets
from rollhouse.cli import main
from rollhouse.runs.directory import Run

POLE, SPREAD = {"env": "rollhouse/CartPole-v1"}, {"env": "rollhouse/Spread-v0"}


def written(path, settings):
    path.write_text(tomli_w.dumps(settings))
    return path


@pytest.mark.parametrize(
    ("agent", "given", "expected"),
    [
        ("ppo", {"env": "Pendulum-v1", "steps": 1e7}, {"anneal_steps": 10**7}),
        ("ppo", POLE | {"steps": 10**6}, {"anneal_steps": 1_500_000}),
        ("ppo", POLE | {"steps": 10**6, "anneal_steps": 150_000}, {"anneal_steps": 150_000}),
        ("ppo", POLE | {"steps": 10}, {"anneal_steps": 150_000}),
        ("ppo", {"env": "Acrobot-v1", "steps": 10**7}, {"anneal_steps": 0}),
        ("bc", POLE | {"steps": 10**6}, {"handover_steps": 500_000}),
        ("llarp", {"env": "LangRearrange-v0", "steps": 557_056}, {"imitation_steps": 2**19, "handover_steps": 300_000}),
        ("llarp", {"env": "LangRearrange-v0", "steps": 10**7, "imitation_steps": 2**18}, {"handover_steps": 150_000}),
    ],
)
def test_schedules_that_the_user_did_not_set_stretch(agent, given, expected):
    assert expected.items() <= configure(agent, given).to_settings().items()


def test_a_stored_config_stretches_unless_its_schedule_was_edited(tmp_path):
    stored = {"agent": "ppo", **configure("ppo", POLE | {"steps": 200_000}).to_settings(), "versions": {"torch": "2"}}
    released = {name: value for name, value in stored.items() if name != "preset_schedules"} | {"anneal_steps": 150_000}

    def annealed_over(settings, steps):
        run = Run(written(tmp_path / "config.toml", settings).parent)
        again = configure("ppo", {"steps": steps} if steps else {}, file=run.path / "config.toml")
        return again.anneal_steps, extended(run, *stored_config(run), steps).anneal_steps

    assert annealed_over(stored, None) == (300_000, 300_000)
    assert annealed_over(stored, 10**6) == annealed_over(stored | {"steps": 1e6}, None) == (1_500_000, 1_500_000)
    assert annealed_over(stored | {"anneal_steps": 7}, 10**6) == (7, 7)
    assert annealed_over(released, 10**6) == (1_500_000, 1_500_000)
    assert annealed_over(released, None) == (150_000, 150_000)


def test_resume_stores_the_stretched_schedule(tmp_path, capsys):
    settings = settings_of("ppo", steps=STRIDE, max_minutes=1e-9)
    del settings["anneal_steps"]
    run = rollhouse.resume(rollhouse.train("ppo", out=tmp_path, **settings), 2_000_000)
    assert run.settings["anneal_steps"] == 2_000_000
    printed = capsys.readouterr().err
    assert "stretch to anneal_steps = 2,000,000" in printed
    assert "the cpu preset, for rollhouse/Pendulum-v1, sets anneal_steps = 200000, learning_rate = 0.002" in printed


def test_the_command_says_that_a_table_adds_a_wrapper(tmp_path, capsys):
    table = {"for": {"rollhouse/Pend*": {"wrap": ["action-repeat:2"]}}}
    assert (
        main(["train", *arguments("ppo", tmp_path / "run", steps=1, config=written(tmp_path / "a.toml", table))]) == 0
    )
    assert 'a.toml, for rollhouse/Pend*, sets wrap = ["action-repeat:2"]' in capsys.readouterr().err


def test_a_partial_file_lies_over_the_preset(tmp_path):
    file = written(tmp_path / "mine.toml", {"gamma": 0.5})
    assert configure("hasac", SPREAD, file=file) == configure("hasac", SPREAD | {"gamma": 0.5})
    assert configure("hasac", SPREAD, "paper", file) == configure("hasac", SPREAD | {"gamma": 0.5}, "paper")
    assert configure("hasac", {}, file=written(file, SPREAD | {"extends": "paper"})) == configure(
        "hasac", SPREAD, "paper"
    )
    assert configure("hasac", SPREAD, file=presets("hasac")["paper"]) == configure("hasac", SPREAD, "paper")
    assert configure("ppo", POLE, file=written(file, {"extends": ""})).anneal_steps == 0

    mine = {"env": "LangRearrange-v0", "eval_env_kwargs": {"resolution": 32}}
    assert configure("ppo", {}, file=written(file, mine)).eval_env_kwargs == {"split": "validation", "resolution": 32}
    stored = mine | {"versions": {"torch": "2"}}
    assert configure("ppo", {}, file=written(file, stored)).eval_env_kwargs == {"resolution": 32}


@pytest.mark.parametrize(
    ("agent", "env_id"),
    [
        ("safedreamer", "SafeBattery-v0"),
        ("ppo-lag", "rollhouse/SafeMine-v0"),
        ("ppo", "Hopper-v99"),
        ("motif", "NetHackish-v0"),
    ],
)
def test_a_presets_tables_are_never_for_a_users_env(agent, env_id, monkeypatch):
    monkeypatch.setitem(gym.registry, env_id, gym.envs.registration.EnvSpec(env_id, "toy_envs:Corridor"))
    limit = {"cost_limit": 1} if agent in ("safedreamer", "ppo-lag") else {}
    assert configure_and_explain(agent, {"env": env_id} | limit, None, None)[1] == []


@pytest.mark.parametrize("env", ["CartPole", "gymnasium:CartPole-v1", "rollhouse:rollhouse/CartPole-v1"])
def test_every_spelling_of_an_id_gets_its_table(env):
    table = tomllib.loads(presets("ppo")["cpu"].read_text())["for"]["CartPole-v1|rollhouse/CartPole-v1"]
    assert table.items() <= configure("ppo", {"env": env}).to_settings().items()

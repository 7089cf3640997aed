"""A policy is a plug-in: a run holds only the chosen one's settings, and accepts the others'."""

import pickle

import pytest

from rollhouse.api.config import configure
from rollhouse.cli import main
from rollhouse.engine.config import dump_toml
from rollhouse.errors import InputError


def test_a_config_holds_the_chosen_policys_settings_alone():
    given = {"context_steps": 4, "memory_size": 8, "tree_layers": 3}
    transformer = configure("ppo", given | {"policy": "transformer"}).to_settings()
    compact, recat = (configure("ppo", given | {"text_encoder": name}).to_settings() for name in ("words", "recat"))
    held = [{name: own[name] for name in given if name in own} for own in (transformer, compact, recat)]
    assert held == [{"context_steps": 4}, {"memory_size": 8}, {"memory_size": 8, "tree_layers": 3}]


def test_a_config_survives_copying_and_sending_to_another_process():
    config = configure("ppo", {"text_encoder": "recat", "tree_layers": 3})
    assert pickle.loads(pickle.dumps(config)) == config.updated({}) == config != config.updated({"tree_layers": 2})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lora_rank": 2}, "lora_rank needs --policy llarp"),
        ({"text_init": "run"}, "text_init needs --text-encoder recat"),
        ({"policy": "transformer", "text_encoder": "recat"}, "text_encoder needs --policy compact"),
        ({"policy": "graph", "recurrent": True}, "--policy graph takes no recurrent"),
        ({"text_encoder": "recat", "language_model": "bert"}, "--text-encoder recat takes no language_model"),
        ({"policy": "transformer", "context_steps": 0}, "context_steps must be at least 1"),
        ({"policy": "nethack"}, "unknown policy"),
        ({"context_step": 4}, "did you mean 'context_steps'"),
    ],
)
def test_settings_that_contradict_the_policy_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        configure("ppo", given)


def test_a_stored_config_overrides_what_a_preset_sets_for_another_policy(tmp_path):
    config = configure("llarp", {"policy": "compact", "language_model": "", "language_layers": 0})
    (tmp_path / "config.toml").write_bytes(dump_toml(config.to_settings(), {"torch": "2"}))
    assert configure("llarp", {}, file=tmp_path / "config.toml") == config


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ([], ["memory-size"]),
        (["--policy", "llarp"], ["lora-rank"]),
        (["--text-encoder", "recat"], ["memory-size", "tree-layers"]),
    ],
)
def test_help_shows_the_chosen_policys_flags(capsys, flags, shown):
    with pytest.raises(SystemExit):
        raise SystemExit(main(["train", "ppo", *flags, "--help"]))
    text = capsys.readouterr().out
    assert [name for name in ("memory-size", "lora-rank", "tree-layers") if f"--{name}" in text] == shown

from dataclasses import make_dataclass

import numpy as np
import pytest

from rollhouse.engine.config import Config, dump_toml, merge_env_kwargs, read_toml
from rollhouse.errors import InputError


def test_a_config_survives_its_file(tmp_path):
    kwargs = {"limit": None, "nested": {'é "': [1, 2.5]}, "path": tmp_path}
    config = Config(env="a\nb", env_kwargs=kwargs, wrap=["x"], steps=1e6, seed=np.int64(3), max_minutes=1)
    (tmp_path / "config.toml").write_bytes(dump_toml(config.to_settings(), {"torch": "2"}))
    assert Config.from_settings(read_toml(tmp_path / "config.toml")) == config
    assert (config.steps, config.env_kwargs["limit"], config.wrap) == (1_000_000, None, ("x",))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows(encoding, tmp_path):
    (tmp_path / "a.toml").write_bytes('env = "é"\r\n\r\nsteps = 1_000\r\n'.encode(encoding))
    assert read_toml(tmp_path / "a.toml") == {"env": "é", "steps": 1000}


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"steps = ", "not valid TOML"), (b'env = "\xe9"', "not UTF-8"), (b"version = 2", "format version 2")],
)
def test_bad_files(data, message, tmp_path):
    (tmp_path / "a.toml").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_toml(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stpes": 1}, "did you mean 'steps'"),
        ({"steps": 0}, "at least 1"),
        ({"steps": 1.5}, "whole number"),
        ({"steps": True}, "whole number"),
        ({"max_minutes": float("nan")}, "finite number"),
        ({"max_minutes": 10**400}, "finite number"),
        ({"compile": "no"}, "true or false"),
        ({"env_kwargs": [1]}, "table of names"),
        ({"env_kwargs": {"f": print}}, "JSON data"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        Config.from_settings(settings)


@pytest.mark.parametrize(
    ("field", "message"),
    [(("a", int), "needs a default"), (("out", str, ""), "uses itself"), (("a", int | None, None), "must be a bool")],
)
def test_bad_fields(field, message):
    with pytest.raises(InputError, match=message):
        make_dataclass("Mine", [field], bases=(Config,), kw_only=True).from_settings({})


def test_a_choice_of_tasks_replaces_the_whole_earlier_choice():
    base = {"split": "train", "families": ["a"], "resolution": 32}
    assert merge_env_kwargs(base, {"tasks": "t"}) == {"resolution": 32, "tasks": "t"}
    assert merge_env_kwargs(base, {"resolution": 64}) == base | {"resolution": 64}

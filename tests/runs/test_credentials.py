import json

import pytest
from quick_runs import STRIDE, train

import rollhouse
from rollhouse import credentials
from rollhouse.cli import main
from rollhouse.credentials import redacted, revealed
from rollhouse.envs.classic.pendulum import Pendulum
from rollhouse.errors import InputError

KEY = "Zq81xT0pLm4vB7c2"


@pytest.fixture(autouse=True)
def as_a_new_process(monkeypatch):
    monkeypatch.setattr(credentials, "_originals", {})


@pytest.mark.parametrize(
    "kwargs",
    [
        {"api_key": KEY},
        {"apiKey": KEY, "other": {"api_key": KEY[::-1]}},
        {"key": KEY},
        {"maps_key": KEY},
        {"hf_token": KEY},
        {"password": KEY},
        {"api_keys": [KEY, KEY[::-1]]},
        {"headers": {"Authorization": f"Basic {KEY}"}},
        {"headers": [["X", f"Bearer {KEY}"]]},
        {"url": f"https://me:{KEY}@localhost/v1"},
        {"url": f"https://localhost/v1?a=1&api-key={KEY}&b=2"},
        {"anything": f"sk-{KEY}"},
        {"wrap": (f"mine:Wrapper:size=3,token={KEY}",)},
    ],
    ids=str,
)
def test_a_credential_is_hidden_and_comes_back(kwargs):
    hidden = redacted({"env_kwargs": kwargs})
    assert KEY not in json.dumps(hidden) and KEY[::-1] not in json.dumps(hidden)
    assert redacted(hidden) == hidden
    assert revealed(hidden) == {"env_kwargs": kwargs}


def test_a_hidden_text_comes_back_only_where_it_was():
    hidden = redacted({"note": "token=subprocess:getoutput"})["note"].removeprefix("token=")
    with pytest.raises(InputError, match="never stored"):
        revealed({"note": hidden})


def test_other_settings_stay():
    settings = {"key": "observation/image_0", "text_key": "instruction", "token": "X", "eos_token": "<|endoftext|>"}
    settings |= {"max_tokens": 100, "api_key_env": "MY_API_KEY", "secret": "apple", "wrap": ["noise:0.1,key=rgb"]}
    settings |= {"tasks": "runs/task-sk-learning-curves/a.jsonl", "key_file": "/keys/a1b2c3d4e5", "api_key": ""}
    assert redacted(settings) == settings


def test_the_variable_that_holds_it_is_named(monkeypatch):
    monkeypatch.setenv("SIMULATOR_KEY", KEY)
    assert redacted({"login": f"me/{KEY}"}) == {"login": "me/${env:SIMULATOR_KEY}"}


def test_no_file_holds_it_and_the_run_resumes(tmp_path, monkeypatch):
    given, build = [], Pendulum.__init__

    def init(self, num_envs, device, seed, max_episode_steps=3, api_key=""):
        given.append(api_key)
        build(self, num_envs, device, seed, max_episode_steps=3)

    monkeypatch.setattr(Pendulum, "__init__", init)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    run = train("ppo", tmp_path / "run", env_kwargs={"api_key": KEY}, steps=STRIDE)
    kwargs = json.dumps({"api_key": KEY})
    assert main(["record", str(run.path), "--env-kwargs", kwargs, "--episodes", "1", "--out", "mine-v0"]) == 0

    credentials._originals.clear()
    with pytest.raises(InputError, match=r"env_kwargs.api_key .* \$ROLLHOUSE_ENV_KWARGS_API_KEY"):
        rollhouse.resume(run, 2 * STRIDE)
    monkeypatch.setenv("ROLLHOUSE_ENV_KWARGS_API_KEY", KEY)
    rollhouse.resume(run, 2 * STRIDE, progress=False)
    assert main(["report", str(run.path), "--episodes", "1", "--clips", "0", "--out", str(tmp_path / "a.html")]) == 0
    assert set(given) == {KEY}
    assert [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()] == []

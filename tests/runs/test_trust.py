"""Someone else's run, config or dataset imports nothing and contacts nothing, unless the user says so."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w
from quick_runs import STRIDE, train

import rollhouse
from rollhouse.api.registry import AGENTS, MODELS, agent_class, presets, pretrained_runs
from rollhouse.cli import main
from rollhouse.engine.config import read_toml
from rollhouse.errors import InputError, UntrustedError
from rollhouse.imports import resolve
from rollhouse.runs.directory import Run
from rollhouse.runs.references import references
from rollhouse.runs.trust import require_trust

MODULE = """
import pathlib

from rollhouse.agents.ppo.agent import PPO
from rollhouse.envs.classic.pendulum import Pendulum

pathlib.Path({mark!r}).touch()
"""


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("ROLLHOUSE_TRUST", raising=False)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("theirs", None)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train("ppo", tmp_path_factory.mktemp("plain"), steps=STRIDE).path


@pytest.fixture
def mark(tmp_path):
    """The file that appears when the module `theirs` is imported."""
    Path("theirs.py").write_text(MODULE.format(mark=str(tmp_path / "mark")))
    return tmp_path / "mark"


def edited(run, to="run", **changes):
    file = Path(shutil.copytree(run, to), "config.toml")
    file.write_text(tomli_w.dumps(tomllib.loads(file.read_text()) | changes))
    return to


def as_a_new_process(mark):
    sys.modules.pop("theirs", None)
    sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(mark.parent)]
    mark.unlink(missing_ok=True)


@pytest.mark.parametrize(
    "command",
    [
        "eval run --episodes 1",
        "eval run --env rollhouse/Pendulum-v1 --episodes 1",
        "report run --episodes 1 --clips 0",
        "resume run --steps 32",
        "play --policy run",
        "record run --episodes 1 --out made-v0",
        "fit rssm --run run",
        "fit scod --run run --out new --wrap noise:0.1",
        "train ppo --config run/config.toml --out new",
    ],
)
def test_each_command_refuses_and_lists_what_is_named(command, plain, mark, capsys, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "datasets")
    edited(plain, env="theirs:Pendulum", wrap=["theirs:Wrapper"])
    assert main(command.split()) == 2
    message = capsys.readouterr().err
    assert all(part in message for part in ("env = 'theirs:Pendulum'", "wrap = 'theirs:Wrapper'", "--trust"))
    assert not mark.exists()


def test_a_search_and_a_merge(plain, mark, capsys):
    search = {"agent": "ppo", "env": "theirs:Pendulum", "budget": 1, "space": {"gamma": [0.9]}}
    Path("search.toml").write_text(tomli_w.dumps(search))
    edited(plain, env="theirs:Pendulum")
    for command in ("tune search.toml --out found", "merge run run --out merged"):
        assert main(command.split()) == 2
        assert "env = 'theirs:Pendulum'" in capsys.readouterr().err
    assert not mark.exists()


def test_a_datasets_env_arguments(mark, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "datasets")
    assert main(["record", "random", "--env", "rollhouse/Pendulum-v1", "--episodes", "1", "--out", "theirs-v0"]) == 0
    metadata = json.loads((file := Path("datasets/theirs-v0/data/metadata.json")).read_text())
    metadata["rollhouse"]["env_kwargs"] = {"url": "http://localhost:1"}
    file.write_text(json.dumps(metadata))
    assert main(["fit", "rssm", "--dataset", "theirs-v0"]) == 2
    assert "env_kwargs.url = 'http://localhost:1'" in capsys.readouterr().err


def test_trust_opens_it_once(plain, mark):
    edited(plain, env="theirs:Pendulum")
    for command in ("eval run --episodes 1", "resume run --steps 32"):
        assert main([*command.split(), "--trust"]) == 0
        assert mark.exists()
        as_a_new_process(mark)
        assert main(command.split()) == 2


def test_load_needs_trust_only_for_what_it_imports(plain, mark):
    rollhouse.load(edited(plain, "other-env", env="theirs:Pendulum"))
    run = edited(plain, agent="theirs:PPO")
    for opens in (rollhouse.load, rollhouse.load_model, rollhouse.resume, lambda _: train("ppo", "new", init=run)):
        with pytest.raises(UntrustedError, match="agent = 'theirs:PPO'"):
            opens(run)
    assert not mark.exists()
    assert rollhouse.load(run, trust=True).step == STRIDE
    assert mark.exists()


def test_an_own_run_opens_when_copied_or_retuned_but_not_with_other_code_or_arguments(mark, tmp_path, monkeypatch):
    own = train("ppo", "own", env="theirs:Pendulum", steps=STRIDE).path
    as_a_new_process(mark)
    assert Run(edited(own, "copy", learning_rate=0.1)).settings["env"] == "theirs:Pendulum"
    with pytest.raises(UntrustedError):
        Run(edited(own, "other-arguments", env_kwargs={"max_episode_steps": 3})).settings  # noqa: B018

    shutil.copy("theirs.py", "copy")  # as if it came back from someone else, with a module of the same name
    monkeypatch.chdir("copy")
    assert main(["eval", "."]) == 2
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert main(["eval", "own"]) == 2
    assert not mark.exists()
    monkeypatch.setenv("ROLLHOUSE_TRUST", str(own))
    assert (main(["eval", "own", "--episodes", "1"]), mark.exists()) == (0, True)


def test_without_a_state_folder_the_process_still_knows_its_own(mark, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "theirs.py/state")
    with pytest.warns(UserWarning, match="will need --trust"):
        run = train("ppo", "own", env="theirs:Pendulum", steps=STRIDE)
    as_a_new_process(mark)
    assert run.settings["env"] == "theirs:Pendulum"


def test_our_own_names_and_bare_words_never_reach_the_working_directory(mark):
    resolve("rollhouse.agents.ppo.agent:PPO")
    with pytest.raises(InputError, match="module:Name"):
        resolve("theirs")
    assert str(Path.cwd()) not in sys.path
    assert not mark.exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "subprocess:getoutput"},
        {"env": "theirs:CartPole-v1"},
        {"env": "theirs:"},
        {"env": "pettingzoo:theirs"},
        {"env": "rollhouse.cli:main"},
        {"env": "rollhouse.imports:import_module"},
        {"env_kwargs": {"batched": "theirs:Pendulum"}},
        {"eval_env_kwargs": '{"batched": "theirs:Pendulum", "other": null}'},
        {"env_kwargs": {"name": "${env:HOME}"}},
        {"env_kwargs": {"host": "localhost"}},
        {"vary": {"batched": ["theirs:Pendulum"]}},
        {"wrap": "theirs:Wrapper:3"},
        {"wrap": ["shaping:cost=1,theirs:feature=2"]},
        {"wrap": ["rollhouse.methods.bilevel.wrapper:Shaping:theirs:feature=2"]},
        {"wrap": ["fps:someone/prior"]},
        {"wrap": ["idempotent-codec:run,prior=someone/prior"]},
        {"vision": "theirs:factory"},
        {"language_model": "someone/model"},
        {"features": ["theirs:feature"]},
        {"collect_policy": "prompted:someone/model"},
        {"judge": "someone/model"},
        {"judge_kwargs": {"url": "http://localhost:1/v1"}},
        {"judge_kwargs": {"api_key_env": "HOME"}},
        {"space": {"env": ["CartPole-v1", "theirs:Pendulum"]}},
        {"settings": {"trust": True}},
        {"settings": {"wrap": ["shaping:{a}:{b}=1"]}, "space": {"a": ["theirs"], "b": ["feature"]}},
        {"settings": {"wrap": ["{a}"]}, "space": {"a": ["theirs:Wrapper:1"]}},
    ],
    ids=str,
)
def test_what_takes_trust(settings):
    with pytest.raises(UntrustedError):
        require_trust(settings, "config.toml")


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "Hopper-v5", "device": "cuda:0", "init": "pretrained:rearrange-best", "goal": "Note: go down."},
        {"env": "rollhouse:LangRearrange-v0", "collect_policy": "expert:search", "replay_codec": "fsar:codec"},
        {"env": "pettingzoo:mpe2.simple_spread_v3", "wrap": ["blank:rgb", "shaping:cost=-1", "motif:/a,task_weight=0"]},
        {"env": "minigrid:MiniGrid-Empty-5x5-v0", "wrap": ["fps:pretrained:rearrange-prior"]},
        {"env": "rollhouse.envs.classic.cartpole:CartPole", "agent": "rollhouse.agents.ppo.agent:PPO"},
        {"settings": {"wrap": ["noise:{level}"]}, "space": {"level": [0.1, 0.2]}},
    ],
    ids=str,
)
def test_what_takes_none(settings):
    require_trust(settings, "config.toml")


def test_nothing_that_we_ship_takes_trust():
    files = [path for agent in AGENTS | MODELS for path in presets(agent).values()]
    files += [path / "config.toml" for path in pretrained_runs().values()]
    defaults = [{name: f.default for name, f in agent_class(a).Config.__dataclass_fields__.items()} for a in AGENTS]
    texts = [{name: value for name, value in own.items() if isinstance(value, str)} for own in defaults]
    assert [found for settings in [*map(read_toml, files), *texts] for found in references(settings)] == []


@pytest.mark.parametrize("judge", ["check.json", "models/judge"])
def test_an_own_run_with_a_local_judge_opens_from_another_directory(judge, monkeypatch):
    Path("models/judge").mkdir(parents=True)
    Path("check.json").touch()
    run = train("motif", Path("own").absolute(), judge=judge, steps=STRIDE, eval_episodes=0)
    monkeypatch.chdir("models")
    assert run.settings["judge"] == judge

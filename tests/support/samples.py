"""The archives in tests/project/samples. Run this file to write the missing ones; none is ever written again.

An archive holds stored files, all that they were made from, and `expected.json`: what was read from them then. Both
the writer and the reader of a sample work in the current directory.
"""

import json
import os
import shutil
import tarfile
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest import mock

import safetensors.torch
import sample_runs
import torch
from lamps import LAMP
from sample_runs import coarsened, moments, shrink, sizes, train
from scripted_judges import Scripted, corridor_preferences

import rollhouse
from rollhouse.cli import main
from rollhouse.data import read_dataset
from rollhouse.data.codecs.frames import PLAIN_CODECS
from rollhouse.data.storage import TRANSPARENT
from rollhouse.data.writer import copy_episodes
from rollhouse.engine.config import read_toml
from rollhouse.llm_bridges.preferences import RewardModel, fit_reward
from rollhouse.methods.merging import fisher
from rollhouse.methods.scod.stored import Calibration

FOLDER = Path(__file__).resolve().parents[1] / "project" / "samples" / "v1"
EXPECTED, HERE = Path("expected.json"), "$HERE"  # the second stands for the directory in absolute paths
CODECS = (*TRANSPARENT, *PLAIN_CODECS, "fsar")

_TRAINING = """agent = "ppo"
env = "rollhouse/Pendulum-v1"
episodes = 2
settings = { steps = 16, num_envs = 2, rollout_steps = 8, hidden_sizes = [4], env_kwargs = { max_episode_steps = 3 } }
"""
SEARCHES = {
    "random": _TRAINING + "space = { clip = { low = 0.1, high = 0.3 } }",
    "quick-tune": _TRAINING + 'starts = ["start"]\nepoch_steps = 16\nreturn_range = [-50, 0]\nspace.clip = [0.1, 0.2]',
    "decoupled-bo": """run = "start"
episodes = 2
candidates = 4
first_points = 1
settings = { wrap = ["action-scale:{throttle},1"] }
space.throttle = { low = 0.2, high = 1.0 }
limits.usual.at_most = 1
""",
    "swap-nas": f'agent = "bc"\nenv = "{LAMP}"\nsamples = 4\ninitialisations = 1\nsize = 2',
}


def write_search(method):
    if method == "quick-tune":
        shrink(train("ppo", "start", env="rollhouse/Pendulum-v1", eval_episodes=0))
    if method == "decoupled-bo":
        shrink(train("ppo-lag", "start", env_kwargs={"max_episode_steps": 3}))
    Path("search.toml").write_text(f'method = "{method}"\nbudget = 2\n{SEARCHES[method]}\n')
    rollhouse.tune("search.toml", "search", progress=False)


def read_search():
    best = read_toml(Path("search/best.toml"))
    *earlier, new = rollhouse.tune("search.toml", "search", budget=3, progress=False).trials
    assert "score" in new, new
    return {"trials": [[trial["point"], trial["score"]] for trial in earlier], "agent": best["agent"]}


def write_datasets():
    kwargs = '{"resolution": 16, "split": "new_scenes", "max_episode_steps": 2}'
    words = ["expert", "--env", "LangRearrange-v0", "--env-kwargs", kwargs, "--episodes", "1", "--codec", "none"]
    assert main(["record", *words, "--out", "none-v0"]) == 0
    fsar = shrink(train("fsar", "codec")).path
    for codec in CODECS[1:]:
        copy_episodes(read_dataset("none-v0"), [0], f"{codec}-v0", f"fsar:{fsar}" if codec == "fsar" else codec)
    shutil.rmtree(fsar)


def read_datasets():
    found = {}
    for codec in CODECS:
        dataset = read_dataset(f"{codec}-v0")
        (episode,) = dataset.episodes()
        arrays = episode.obs | {"actions": episode.actions, "rewards": episode.rewards}
        found[codec] = {name: [*array.shape, *moments(array)] for name, array in arrays.items()}
        ends = [episode.terminated.tolist(), episode.truncated.tolist(), episode.success]
        found[codec] |= {"ends": ends, "env": [dataset.env_id, dataset.env_kwargs]}
    return found


def write_hand_over():
    run = train("ppo")
    rollhouse.fit_hand_over(run, "hand-over", wrap=["action-repeat:2"], episodes=8, budget=0.5, progress=False)
    shutil.rmtree(run)


def read_hand_over():
    stored, policy = Calibration.load("hand-over"), rollhouse.load_hand_over("hand-over", lambda obs: 1)
    states = torch.linspace(-0.2, 0.2, 32).view(8, 4)
    return {
        "actions": [int(policy.act(state.numpy())) for state in states],
        "scores": stored.rejector(torch.full((8,), 0.6), states).tolist(),
        "thresholds": [stored.threshold(), stored.threshold(0.3)],
    }


def write_merge():
    base = train("ppo", "base", eval_episodes=0)
    tuned = [train("ppo", f"tuned-{seed}", init=base, seed=seed, anchor=1.0, eval_episodes=0) for seed in (1, 2)]
    rollhouse.merge(base, tuned, out="merged")
    for run in tuned:
        shutil.rmtree(run)


def read_merge():
    with mock.patch.object(fisher, "own_env", None):  # so that it is read, and not measured again
        stored = fisher.fisher_of("base")
    return {
        "fisher": sorted(own.sum().item() for own in stored.values()),
        "weights": sizes(rollhouse.load("merged").network),
    }


def write_reward(network):
    fit_reward(corridor_preferences(), network=network, updates=2).save("reward")
    if network == "conv":
        path = Path("reward/weights.safetensors")
        path.write_bytes(safetensors.torch.save(coarsened(safetensors.torch.load(path.read_bytes()))))


def read_reward():
    model = RewardModel.load("reward")
    return {"scores": model.score(["You open the vault.", "a rose", ""]), "threshold": model.threshold(0.5)}


def write_replies():
    backend = Scripted(str.upper, len, cache="replies.sqlite")
    backend.complete(["a question"])
    backend.log_probs(["a choice"], ["A", "B"])


def read_replies():
    backend = Scripted(cache="replies.sqlite")  # it can answer nothing itself
    return [backend.complete(["a question"])[0].text, *backend.log_probs(["a choice"], ["A", "B"])[0]]


SAMPLES = {
    **{
        f"run-{name}": (partial(sample_runs.write, name), partial(sample_runs.read, name))
        for name in sample_runs.SETTINGS
    },
    **{f"search-{method}": (partial(write_search, method), read_search) for method in SEARCHES},
    **{f"reward-{network}": (partial(write_reward, network), read_reward) for network in ("ngrams", "conv")},
    "datasets": (write_datasets, read_datasets),
    "hand-over": (write_hand_over, read_hand_over),
    "merge": (write_merge, read_merge),
    "replies": (write_replies, read_replies),
}


def unpack(archive):
    with tarfile.open(archive) as file:
        file.extractall(filter="data")
    _replace_in_text(HERE, str(Path.cwd()))


def _replace_in_text(old, new):
    for path in Path().rglob("*"):
        if path.suffix in (".toml", ".json", ".jsonl"):
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def _write_archive(archive, write, read):
    with tempfile.TemporaryDirectory() as made, tempfile.TemporaryDirectory() as copy:
        with chdir(made):
            write()
            for pattern in ("events.*", ".lock", "trials.png", "curve.png"):  # nothing reads these
                for path in [*Path().rglob(pattern)]:
                    path.unlink()
            _replace_in_text(str(Path.cwd()), HERE)
        with chdir(shutil.copytree(made, copy, dirs_exist_ok=True)):  # reading changes some
            _replace_in_text(HERE, str(Path.cwd()))
            Path(made, EXPECTED).write_text(json.dumps(read()))
        with tarfile.open(archive, "w:xz") as file:
            for path in sorted(Path(made).iterdir()):
                file.add(path, path.name, filter=_anonymous)


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    os.environ["MINARI_DATASETS_PATH"] = "datasets"
    for name, functions in SAMPLES.items():
        if not (archive := FOLDER / f"{name}.tar.xz").exists():
            _write_archive(archive, *functions)

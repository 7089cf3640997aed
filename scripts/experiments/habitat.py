"""Policies trained on the native camera, scored on habitat-sim's frames; `ppo` on exported PointNav; and the tests.

It needs habitat-sim and habitat-lab. In scripts/, `python -m experiments.habitat` draws the frames side by side.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image

import rollhouse
from experiments.claims import SUCCESS, Options, Recipe, claim, claims_table, gathered, markdown, result_of, shown
from experiments.playing import episodes_of
from experiments.rearranging import ENV, first_tries, play, successes, values_of
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.rearrange import export_habitat
from rollhouse.envs.rearrange.env import RENDERERS

ROOT = Path(__file__).resolve().parents[2]
POLICIES = {"open": {"require_stop": False}, "compact": {}}  # each with its rules
TASKS, EPISODES, SEEDS = 200, 100, 2
APARTMENTS = (*range(8), *range(2000, 2004))  # to train in, and to test in
PPO = Recipe("ppo", None, {"num_envs": 1, "rollout_steps": 512, "env_kwargs": {"workers": 0}, "eval_episodes": 0})
TESTS = ("tests/envs/rearrange/scene/test_habitat.py", "tests/envs/external/test_habitat_lab.py")
Row = dict[str, Any]


def run(options: Options) -> dict[str, Any]:
    measures: dict[str, Callable[[Options], Row]] = {name: partial(_transfer, name) for name in POLICIES}
    measures |= {"frames": _likeness, "ppo": _ppo, "random": _random, "tests": _tests}
    rows = gathered(options, measures, long=["ppo"])
    claims = [
        claim(
            f"`rearrange-open`, Habitat less native: {label}", "difference in success, %", _gap(rows["open"], key), -0.1
        )
        for key, label in (("first_try", "first try"), ("success", "success"))
    ]
    for key, metric in (("success", SUCCESS), ("spl", "SPL (success), %")):
        for index, seed in enumerate(rows["ppo"]["seeds"]):
            claims.append(
                claim(f"PointNav, seed {index}", metric, seed[key], baselines={"random": rows["random"][key]})
            )
    return result_of(claims, rows)


def _gap(row: Row, key: str) -> list[int]:
    return [there - here for there, here in zip(row["habitat"][key], row["native"][key], strict=True)]


def _transfer(name: str, options: Options) -> Row:
    row = {}
    for renderer in RENDERERS:
        kwargs = POLICIES[name] | {"split": "test", "renderer": renderer}
        episodes = play(f"pretrained:rearrange-{name}", kwargs, options.seed, episodes=TASKS)
        row[renderer] = {"first_try": first_tries(episodes), "success": successes(episodes)}
    return row


def _paired_frames(envs: int, steps: int, **kwargs: Any) -> list[Tensors]:
    """What each renderer shows of the planner's first steps on validation tasks."""
    seen = []
    for renderer in RENDERERS:
        with rollhouse.make(ENV, envs, "cpu", split="validation", renderer=renderer, **kwargs) as env:
            frames: list[Any] = [env.reset().obs]
            frames += [env.step(env.expert_action()).obs for _ in range(steps - 1)]
        seen.append({key: torch.cat([frame[key] for frame in frames]) for key in frames[0]})
    return seen


def _likeness(options: Options) -> Row:
    native, habitat = _paired_frames(16, 6, segmentation=True)
    return {
        "frames": len(native["rgb"]),
        "brightness": [own["rgb"].float().mean().item() for own in (native, habitat)],
        "difference": (native["rgb"].float() - habitat["rgb"]).abs().mean().item(),
        "same_class": (native["segmentation"] == habitat["segmentation"]).float().mean().item(),
    }


def _pointnav(options: Options) -> str:
    config = options.runs / "dataset" / "pointnav.yaml"
    if not config.exists():
        export_habitat(config.parent, APARTMENTS)
    return f"habitat:{config}"


def _navigation(source: str | Path, options: Options) -> Row:
    episodes = episodes_of(source, EPISODES, _pointnav(options), {"split": "test", "workers": 0})
    return {"success": successes(episodes), "spl": [round(value, 3) for value in values_of(episodes, "spl")]}


def _ppo(options: Options) -> Row:
    runs = [PPO.train(_pointnav(options), options.runs / f"ppo-{seed}", seed) for seed in options.seeds(SEEDS)]
    return {"seeds": [_navigation(path, options) for path in runs]}


def _random(options: Options) -> Row:
    return _navigation("random", options)


def _tests(options: Options) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "pytest", "-q", f"--junitxml={folder}/out.xml", *TESTS], cwd=ROOT)
        cases = ElementTree.parse(f"{folder}/out.xml").iter("testcase")
    outcomes = {case.attrib["name"]: case[0].tag if len(case) else "passed" for case in cases}
    versions = {name: metadata.version(name) for name in ("habitat-sim", "habitat-lab", "gym", "numpy")}
    return {"outcomes": outcomes, "versions": versions}


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    rows, keys = result["rows"], ("first_try", "success")
    transfer = [
        [f"`rearrange-{name}`", *(shown(rows[name][renderer][key], SUCCESS) for key in keys for renderer in RENDERERS)]
        for name in POLICIES
    ]
    frames, outcomes = rows["frames"], [*rows["tests"]["outcomes"].values()]
    likeness = [
        f"{frames['frames']}",
        "{:.0f} / {:.0f}".format(*frames["brightness"]),
        f"{frames['difference']:.1f}",
        f"{frames['same_class']:.1%}",
    ]
    return {
        "claims": claims_table(result),
        "transfer": markdown(["%", "First try, native", "…Habitat", "Success, native", "…Habitat"], transfer),
        "frames": markdown(
            ["Frames", "Brightness, native / Habitat", "Mean difference, of 255", "Pixels of the same class"],
            [likeness],
        ),
        "tests": f"{outcomes.count('passed')} of the {len(outcomes)} tests passed.",
    }


if __name__ == "__main__":
    pairs = [np.concatenate(own["rgb"][1::3].numpy(), 1) for own in _paired_frames(4, 6, resolution=128)]
    Image.fromarray(np.concatenate(pairs)).save(ROOT / "docs" / "images" / "habitat.webp", quality=90)

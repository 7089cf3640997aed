"""The open track's policy beside the keyword script and the tied policy, on the test splits and the harder variant."""

import tempfile
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from experiments.claims import Options, Recipe, claim, claims_table, gathered, markdown, result_of
from experiments.rearranging import (
    ENV,
    FIRST_TRY,
    KEYWORD,
    RELEASED_SPLITS,
    Source,
    first_tries,
    play,
    scores,
    splits_table,
    total,
    training_cost,
)
from rollhouse.agents.pretrained import PRETRAINED_ENCODERS
from rollhouse.agents.pretrained.eyes_data import LabelledScenes, score
from rollhouse.envs.rearrange import save_tasks
from rollhouse.envs.rearrange.env import UNSEEN_SPLITS
from rollhouse.envs.rearrange.scene.apartments import TEST_APARTMENTS
from rollhouse.envs.rearrange.scene.variants import DRAWN
from rollhouse.envs.rearrange.tasks.extra import EXTRA_SPLITS, scripted_task
from rollhouse.imports import resolve

OPEN, PLAIN, HARDER = (
    "pretrained:rearrange-open",
    {"require_stop": False},
    {"require_stop": True, "fatal_invalid": True},
)
ROWS = {  # each one's label, policy and rules
    "open": ("`rearrange-open`", OPEN, PLAIN),
    "open-harder": ("the same, harder variant", OPEN, HARDER),
    "keyword": (f"`{KEYWORD}`", KEYWORD, PLAIN),
    "keyword-harder": ("the script, harder variant", KEYWORD, HARDER),
    "best": ("`rearrange-best`", "pretrained:rearrange-best", PLAIN),
}


def run(options: Options) -> dict[str, Any]:
    rows = gathered(options, {name: partial(_measure, name) for name in ROWS} | {"typed": _typed, "eyes": _eyes})
    own = rows["open"]["first_try"]
    rivals = {ROWS[name][0]: total(rows[name]["first_try"]) for name in ("keyword", "best") if name in rows}
    worst = min((*UNSEEN_SPLITS, *EXTRA_SPLITS), key=lambda split: sum(own[split]))
    claims = [
        claim("Nine unseen splits", FIRST_TRY, total(own), 0.8, rivals),
        claim("`free_wording`", FIRST_TRY, own["free_wording"], 0.7),
        claim(f"The worst split, `{worst}`", FIRST_TRY, own[worst], 0.5),
        claim("100 plain instructions, as typed", FIRST_TRY, rows["typed"]),
    ]
    return result_of(claims, rows)


def _open_policy(options: Options) -> Source:
    return (
        Recipe("bc", "open", {"threads": 1}).train(ENV, options.runs / "open", options.seed) if options.train else OPEN
    )


def _typed(options: Options) -> list[int]:
    """The first tries on open_track_typed.toml, with `require_stop`."""
    lines = tomllib.loads(Path(__file__).with_name("open_track_typed.toml").read_text("utf-8"))["tasks"]
    tasks = [
        replace(scripted_task("test", "typed", row, *line), id=str(row), split="typed")
        for row, line in enumerate(lines)
    ]
    with tempfile.TemporaryDirectory() as folder:
        save_tasks(tasks, path := Path(folder, "typed.jsonl"))
        return first_tries(play(_open_policy(options), {"tasks": str(path), "require_stop": True}, options.seed))


def _eyes(options: Options) -> dict[str, dict[str, float]]:
    """Each shipped vision encoder's F1, by looks."""
    scenes = {looks: LabelledScenes(TEST_APARTMENTS, options.seed, looks=looks) for looks in DRAWN}
    return {
        name: {looks: score(resolve(loader)(), own, 2000)["f1_surfaces"] for looks, own in scenes.items()}
        for name, loader in PRETRAINED_ENCODERS.items()
    }


def _measure(name: str, options: Options) -> dict[str, Any]:
    _, policy, rules = ROWS[name]
    source = _open_policy(options) if policy == OPEN else policy
    episodes = [each for split in ("test", "extra") for each in play(source, rules | {"split": split}, options.seed)]
    return scores(episodes) | {"training": training_cost(source) if name == "open" else None}


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    columns = {ROWS[name][0]: row for name, row in result["rows"].items() if name in ROWS}
    eyes = [[f"`{name}`", *map("{:.3f}".format, own.values())] for name, own in result["rows"]["eyes"].items()]
    return {
        "claims": claims_table(result),
        "eyes": markdown(["`looks`", *DRAWN], eyes),
        "splits": splits_table(columns, [*RELEASED_SPLITS, *EXTRA_SPLITS], True),
    }

"""LLaRP beside its baselines and the other shipped policies, on the test splits; and learning by PPO alone.

Settings are chosen on validation. Each run's last checkpoint acts greedily, once on each test task. Seed 0 ships.
"""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments.claims import (
    SEEDS,
    SUCCESS,
    Options,
    Recipe,
    claim,
    claims_table,
    gathered,
    markdown,
    result_of,
    shown,
)
from experiments.rearranging import (
    ENV,
    FIRST_TRY,
    KEYWORD,
    MEANS,
    RELEASED_SPLITS,
    Source,
    play,
    scores,
    splits_table,
    total,
    training_cost,
)
from experiments.reward_tasks import moves, reduced

TEST, EXTRA = {"split": "test"}, {"split": "extra"}
HARDER = TEST | {"require_stop": True, "fatal_invalid": True}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_CORE: dict[str, Any] = {"threads": 1}  # so that minutes are CPU minutes
FIRST_TRY_AIM, SUCCESS_AIM, LEAD_AIM = 0.45, 0.55, 0.08
ARMS = {"named": "LLaRP", "named-scratch": "Transformer from scratch", "named-minilm": "GRU over MiniLM"}  # by preset
OPEN_DATA = {"split": "open", "instructions": 1024}
FURTHER: dict[str, Any] = {"init": "pretrained:rearrange-llarp", "imitation_learning_rate": 3e-3}


@dataclass(frozen=True)
class Row:
    label: str
    recipe: Recipe | None = None
    shipped: str | None = None  # what stands for it without training
    env_kwargs: Mapping[str, Any] = field(default_factory=lambda: TEST)
    options: Mapping[str, Any] = field(default_factory=dict)
    trained_on: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0  # added to the experiment's
    run_of: str | None = None  # another row's policy
    tasks: Callable[[Path], tuple[Mapping[str, Any], Mapping[str, Any]]] | None = None  # to train on, and to score on


ROWS = {
    "keyword": Row(f"`{KEYWORD}`", None, KEYWORD),
    **{
        f"{preset}-{seed}": Row(
            label,
            Recipe("llarp", preset, ONE_CORE),
            "pretrained:rearrange-llarp" if (preset, seed) == ("named", 0) else None,
            seed=seed,
        )
        for preset, label in ARMS.items()
        for seed in range(SEEDS)
    },
    "harder": Row(
        "LLaRP, harder variant", Recipe("llarp", "named", ONE_CORE), None, HARDER, trained_on={"require_stop": True}
    ),
    "keyword-harder": Row("the script, harder variant", None, KEYWORD, HARDER),
    "open": Row("LLaRP on open data", Recipe("llarp", "named", ONE_CORE | FURTHER), trained_on=OPEN_DATA),
    "best": Row("`rearrange-best`", Recipe("bc", "tied", ONE_CORE), "pretrained:rearrange-best"),
    "best-fatal": Row(
        "the same, `fatal_invalid`", None, "pretrained:rearrange-best", TEST | {"fatal_invalid": True}, run_of="best"
    ),
    "compact": Row("`rearrange-compact`", Recipe("bc", "cpu", ONE_CORE), "pretrained:rearrange-compact"),
    "cpu": Row("`llarp --preset cpu`", Recipe("llarp", "cpu", ONE_CORE)),
    "cpu-plain": Row("the same, repeats allowed", options={"switch_off": ["avoid_repeats"]}, run_of="cpu"),
    "scratch": Row("`llarp --preset scratch`", Recipe("llarp", "scratch", ONE_CORE)),
    "recurrent": Row("`bc --preset minilm`", Recipe("bc", "minilm", ONE_CORE)),
    "zero-shot": Row(
        "SmolLM2-135M, prompted",
        None,
        f"prompted:{SMOLLM}",
        TEST | {"rgb": False},
        {"policy_kwargs": {"max_tokens": 24}},
    ),
    "ppo-llarp": Row("LLaRP by PPO alone, reduced tasks", Recipe("llarp", "reward", ONE_CORE), tasks=reduced),
    "ppo-compact": Row(
        "compact by PPO alone, move families",
        Recipe("ppo", "cpu", ONE_CORE | {"steps": 614_400, "eval_episodes": 0}),
        tasks=moves,
    ),
}


def run(options: Options) -> dict[str, Any]:
    if not options.only and not options.train:
        print("the baselines keep their committed figures; --train measures them", file=sys.stderr)
    unshipped = ["zero-shot", *(name for name, row in ROWS.items() if not row.shipped)]
    rows = gathered(options, {name: partial(_measure, name) for name in ROWS}, unshipped)
    return result_of(_claims(rows), rows)


def _measure(name: str, options: Options) -> dict[str, Any]:
    row = ROWS[name]
    trained_on, scored_on = row.tasks(options.runs) if row.tasks else (row.trained_on, row.env_kwargs)
    is_new, start = not (options.runs / name).exists(), time.process_time()
    source = _source(name, options, trained_on)
    cost = training_cost(source) if row.recipe else None
    if cost and isinstance(source, Path) and is_new:
        cost["minutes"] = (time.process_time() - start) / 60
    episodes = play(source, scored_on, options.seed, **row.options)
    if scored_on == TEST and not row.run_of:
        episodes += play(source, EXTRA, options.seed, **row.options)
    return scores(episodes) | {"training": cost}


def _source(name: str, options: Options, env_kwargs: Mapping[str, Any]) -> Source:
    row = ROWS[name]
    trained = row.run_of or name
    if (options.train or not row.shipped) and (recipe := ROWS[trained].recipe):
        return recipe.train(ENV, options.runs / trained, options.seed + row.seed, env_kwargs=dict(env_kwargs))
    assert row.shipped is not None
    return row.shipped


def _by_label(rows: Mapping[str, Any], *names: str) -> dict[str, list[Any]]:
    """The rows whose names begin so, with a policy's seeds together."""
    found: dict[str, list[Any]] = {}
    for name in (name for name in rows if name.startswith(names)):
        found.setdefault(ROWS[name].label, []).append(rows[name])
    return found


def _totals(seeds: Sequence[Any], key: str) -> Sequence[float]:
    """Each seed's rate over the nine unseen splits, or a lone seed's episodes."""
    return [fmean(total(row[key])) for row in seeds] if len(seeds) > 1 else total(seeds[0][key])


def _claims(rows: Mapping[str, Any]) -> list[dict[str, Any]]:
    arms = _by_label(rows, "named")
    rivals = {label: _totals(seeds, "first_try") for label, seeds in arms.items()}
    own, script = rivals.pop("LLaRP"), {"the script": total(rows["keyword"]["first_try"])}
    parts = [
        claim("LLaRP: nine unseen splits", FIRST_TRY, own, FIRST_TRY_AIM),
        claim("LLaRP: nine unseen splits", SUCCESS, _totals(arms["LLaRP"], "splits"), SUCCESS_AIM),
    ]
    for label, theirs in rivals.items():
        lead = [100 * (ours - other) for ours, other in zip(own, theirs, strict=True)]
        parts.append(claim(f"LLaRP: lead over the {label}", "points on the first try", lead, 100 * LEAD_AIM))
    parts.append(claim("LLaRP: at equal steps", FIRST_TRY, own, baselines=rivals))
    parts.append(claim("`rearrange-llarp`", FIRST_TRY, total(rows["named-0"]["first_try"]), baselines=script))
    by_reward = _by_label(rows, "ppo-")
    return parts + [claim(label, SUCCESS, _totals(seeds, "splits"), 0.8) for label, seeds in by_reward.items()]


def _pooled(seeds: Sequence[Any]) -> dict[str, Any]:
    return {
        key: {split: [each for row in seeds for each in row[key][split]] for split in seeds[0][key]}
        for key in ("splits", "first_try")
    }


def _summary(label: str, seeds: Sequence[Any]) -> list[str]:
    first, costs = seeds[0], [row["training"] for row in seeds]
    rates = [shown(_totals(seeds, key), SUCCESS) if key in first else "–" for key in ("first_try", "splits")]
    means = [
        written(fmean(row["means"][name] for row in seeds)) if "means" in first else "–"
        for name, (_, written) in MEANS.items()
    ]
    if not costs[0]:
        return [label, *rates, *means, "", ""]
    minutes = fmean(cost["minutes"] * cost["threads"] for cost in costs)
    return [label, *rates, *means, f"{costs[0]['steps']:,}", f"{minutes:.1f}" if minutes < 10 else f"{minutes:.0f}"]


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    rows = result["rows"]
    detailed = _by_label(rows, "keyword", "named", "harder", "open", "best", "compact")
    columns = {label: _pooled(seeds) for label, seeds in detailed.items() if label != ROWS["best-fatal"].label}
    extra = [split for split in rows["keyword"]["splits"] if split not in RELEASED_SPLITS]
    header = ["Nine unseen splits", "First try, %", "Success, %", "Path-weighted, %", "Wrong objects moved"]
    header += ["Invalid actions", "Env steps", "CPU minutes"]
    policies = _by_label(rows, *(name for name in ROWS if not name.startswith("ppo-")))
    return {
        "totals": markdown(header, [_summary(*pair) for pair in policies.items()]),
        "splits": splits_table(columns, RELEASED_SPLITS),
        "extra": splits_table(columns, extra),
        "claims": claims_table(result),
    }

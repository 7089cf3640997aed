"""MAZero on Skirmish 3m, beside MAPPO and beside itself without OS(λ) and AWPO."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import rollhouse
from experiments.claims import Options, Recipe, claim, claims_table
from experiments.playing import episodes_of, mean_return, win_rate
from rollhouse.agents.configuring import configure, one_run
from rollhouse.agents.loading import read_checkpoint

ENV, SEEDS, EPISODES = "rollhouse/Skirmish-v0", 3, 1000
EQUAL_STEPS = {"steps": 51_200}
SAMPLED_MUZERO = {"optimism": 0.0, "depth_decay": 1.0, "advantage_temperature": 0.0}
ARMS = {
    "MAZero": Recipe("mazero", "cpu", EQUAL_STEPS),
    "MAPPO": Recipe("ppo", "cpu", EQUAL_STEPS),
    "no OS(λ), no AWPO": Recipe("mazero", "cpu", EQUAL_STEPS | SAMPLED_MUZERO),
}


def run(options: Options) -> dict[str, Any]:
    seeds = range(options.seed, options.seed + SEEDS)
    folders = {name: [options.runs / f"arm{arm}-{seed}" for seed in seeds] for arm, name in enumerate(ARMS)}
    early = {
        name: [
            episodes_of(recipe.train(ENV, out, seed), EPISODES) for out, seed in zip(folders[name], seeds, strict=True)
        ]
        for name, recipe in ARMS.items()
    }
    full = [
        _extended(short, options.runs / f"full-{seed}") for short, seed in zip(folders["MAZero"], seeds, strict=True)
    ]

    def wins(**settings: Any) -> list[float]:
        return [win_rate(episodes_of(one, EPISODES, policy_kwargs=settings)) for one in full]

    def at_equal_steps(metric: str, score: Any) -> dict[str, Any]:
        scores = {name: [score(episodes) for episodes in by_seed] for name, by_seed in early.items()}
        return claim(f"At {EQUAL_STEPS['steps']:,} steps", metric, scores.pop("MAZero"), baselines=scores)

    shipped = [int(bool(episode.success)) for episode in episodes_of("pretrained:mazero-3m", EPISODES)]
    minutes = [read_checkpoint(one_run(one)).seconds / 60 for one in full]
    return claim("With search, after the preset's steps", "success, %", wins(), 0.8) | {
        "parts": [
            claim("Each agent alone, without search", "success, %", wins(simulations=0)),
            claim("Training time", "minutes", minutes, 120, higher_is_better=False),
            at_equal_steps("success, %", win_rate),
            at_equal_steps("return", mean_return),
            claim("`mazero-3m`", "success, %", shipped),
        ]
    }


def _extended(short: Path, out: Path) -> Path:
    """An extended run equals one that was as long from the start, so the short one is not trained twice."""
    if not out.exists():
        shutil.copytree(short, out)
    return rollhouse.resume(out, configure("mazero", {"env": ENV}).steps).path


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    return {"claims": claims_table(result)}

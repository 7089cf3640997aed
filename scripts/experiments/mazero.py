"""MAZero on Skirmish 3m, beside MAPPO and beside itself without OS(λ) and AWPO, all for the same number of steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from experiments.claims import Options, Recipe, claim, claims_table
from experiments.playing import episodes_of, win_rate
from rollhouse.api.config import one_run
from rollhouse.api.loading import read_checkpoint

ENV, SEEDS, EPISODES = "rollhouse/Skirmish-v0", 3, 1000
SHIPPED = "pretrained:mazero-3m"  # the `cpu` preset at seed 0
ARMS = {
    "mazero": Recipe("mazero", "cpu"),
    "mappo": Recipe("ppo", "cpu"),
    "ablation": Recipe("mazero", "cpu", {"optimism": 0.0, "depth_decay": 1.0, "advantage_temperature": 0.0}),
}


def run(options: Options) -> dict[str, Any]:
    def trained(name: str, seed: int) -> Path | str:
        if (name, seed) == ("mazero", 0) and not options.train:
            return SHIPPED
        return ARMS[name].train(ENV, options.runs / f"{name}-{seed}", seed)

    runs = {name: [trained(name, seed) for seed in options.seeds(SEEDS)] for name in ARMS}
    wins = {name: [win_rate(episodes_of(one, EPISODES)) for one in seeds] for name, seeds in runs.items()}
    alone = [win_rate(episodes_of(one, EPISODES, policy_kwargs={"simulations": 0})) for one in runs["mazero"]]
    minutes = [read_checkpoint(one_run(one)).seconds / 60 for one in runs["mazero"]]
    metric = "success, %"
    return claim("Wins, with search", metric, wins["mazero"], 0.8) | {
        "parts": [
            claim("At equal steps", metric, wins["mazero"], baselines={"MAPPO": wins["mappo"]}),
            claim("At equal steps", metric, wins["mazero"], baselines={"no OS(λ), no AWPO": wins["ablation"]}),
            claim("Each agent alone, without search", metric, alone),
            claim("Training time, on one thread", "minutes", minutes, 120, higher_is_better=False),
            claim("The first seed", metric, [int(n < round(wins["mazero"][0] * EPISODES)) for n in range(EPISODES)]),
        ]
    }


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    return {"claims": claims_table(result)}

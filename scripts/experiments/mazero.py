"""MAZero on two maps of Skirmish, beside a script, beside MAPPO, and beside itself without OS(λ) and AWPO."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from experiments.claims import SUCCESS, Options, Recipe, claim, claims_table, gathered, markdown, result_of, shown
from experiments.playing import episodes_of, win_rate
from experiments.seed_rows import Arm, Figures, over_seeds, seed_rows, with_seeds

ENV, EPISODES = "rollhouse/Skirmish-v0", 1000
STEPS, LONGER = {"3m": 102_400, "2s3z": 204_800}, 4
SEARCHES = {"wins": {}, "deeper": {"simulations": 50}, "alone": {"simulations": 0}}
ABLATION = {"optimism": 0.0, "depth_decay": 1.0, "advantage_temperature": 0.0}


def _wins(trained: Path, **acting: int) -> Figures:
    return {"wins": win_rate(episodes_of(trained, EPISODES, policy_kwargs=acting))}


def _wins_by_search(trained: Path) -> Figures:
    return {name: _wins(trained, **acting)["wins"] for name, acting in SEARCHES.items()}


def _arms(name: str, steps: int) -> dict[str, Arm]:
    def recipe(agent: str, times: int = 1, **settings: float) -> Recipe:
        annealing = {"mazero": 120_000, "ppo": 128_000}[agent] * times * steps // STEPS["3m"]  # as in the presets
        length = {"steps": times * steps, "anneal_steps": annealing}
        return Recipe(agent, "cpu", {"env_kwargs": {"map": name}, **length, **settings})

    return {
        f"{name}-mazero": Arm(recipe("mazero"), ENV, _wins_by_search),
        f"{name}-ablation": Arm(recipe("mazero", 1, **ABLATION), ENV, _wins),
        f"{name}-mappo": Arm(recipe("ppo"), ENV, _wins),
        f"{name}-longer": Arm(recipe("ppo", LONGER), ENV, _wins),
    }


def run(options: Options) -> dict[str, Any]:
    seeds = seed_rows({arm: own for name, steps in STEPS.items() for arm, own in _arms(name, steps).items()})
    rows = gathered(options, seeds | {"script": _script}, [*seeds])
    parts = []
    for name in STEPS:
        if not (wins := over_seeds(rows, f"{name}-mazero", "wins")):
            continue
        title = with_seeds(name, wins)
        rivals = {
            "mappo": ("at equal steps", "MAPPO"),
            "longer": (f"in 1/{LONGER} of the steps", "MAPPO"),
            "ablation": ("ablation", "no OS(λ), no AWPO"),
        }
        for arm, (about, label) in rivals.items():
            other = over_seeds(rows, f"{name}-{arm}", "wins")
            if min(len(wins), len(other)) > 1:  # one seed can't show a lead
                parts.append(claim(f"{title}: {about}", SUCCESS, wins, baselines={label: other}))
        if name == "3m":
            parts.append(claim(f"{title}: wins", SUCCESS, wins, 0.95))
        if minutes := over_seeds(rows, f"{name}-mazero", "minutes"):
            parts.append(claim(f"{title}: training", "CPU minutes", minutes, 120, higher_is_better=False))
    return result_of(parts, rows)


def _script(options: Options) -> Figures:
    return {name: [int(bool(e.success)) for e in episodes_of("expert", EPISODES, ENV, {"map": name})] for name in STEPS}


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    def cell(arm: str, figure: str) -> str:
        wins = over_seeds(result["rows"], arm, figure)
        return with_seeds(shown(wins, SUCCESS), wins) if wins else "not run"

    lines = {"MAZero": ("mazero", "wins"), "…with 50 simulations": ("mazero", "deeper")}
    lines |= {"…each agent alone": ("mazero", "alone")}
    lines |= {"MAPPO": ("mappo", "wins"), f"…with {LONGER} times the steps": ("longer", "wins")}
    rows = [[label, *(cell(f"{name}-{arm}", figure) for name in STEPS)] for label, (arm, figure) in lines.items()]
    rows.append(["Scripted focus fire", *(shown(result["rows"]["script"][name], SUCCESS) for name in STEPS)])
    header = ["Wins, %", *(f"{name}, {steps:,} steps" for name, steps in STEPS.items())]
    return {"claims": claims_table(result), "wins": markdown(header, rows)}

"""HASAC beside MAPPO on Spread, Skirmish and MaMuJoCo, at three target entropies, and on the matrix game."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from experiments.claims import SUCCESS, Options, Recipe, claim, claims_table, gathered, markdown, result_of, shown
from experiments.playing import episodes_of, mean_return, returns, win_rate
from experiments.seed_rows import Arm, Figures, over_seeds, seed_rows, with_seeds

GAME_SEEDS, SHARES = 10, (0.0, 0.3, 0.98)
SPREAD, SKIRMISH, MPE2 = "rollhouse/Spread-v0", "rollhouse/Skirmish-v0", "pettingzoo:mpe2.simple_spread_v4"
CONTINUOUS = {"env_kwargs": {"continuous_actions": True}}
MAMUJOCO = "pettingzoo:gymnasium_robotics.mamujoco_v1"
CHEETAH = {"env_kwargs": {"scenario": "HalfCheetah", "agent_conf": "2x3", "workers": 0}, "eval_episodes": 4}
# Skirmish's small networks and SOAP, with which a short run learns.
SMALL = {"hidden_sizes": [64, 64], "optimizer": "soap", "warmup_steps": 2048, "temperature_learning_rate": 3e-3}
SMALL |= {"learning_rate": 4e-3, "actor_learning_rate": 4e-3, "target_rate": 0.1}
SHORT_SPREAD = SMALL | {"steps": 76_800, "anneal_steps": 96_000, "eval_every": 25_600}
SHORT_SPREAD |= {"num_envs": 128, "rollout_steps": 4, "updates": 10}
WALKER = {"env_kwargs": {"scenario": "Walker2d", "agent_conf": "2x3", "workers": 0}, "eval_episodes": 0}
WALKER |= {"steps": 81_920, "anneal_steps": 102_400, "num_envs": 32, "optimizer": "soap"}
WALKER_HASAC = SMALL | WALKER | {"updates": 12, "return_steps": 5, "temperature": 0.1}
WALKER_MAPPO = WALKER | {"rollout_steps": 32, "epochs": 4, "learning_rate": 3e-3}
# The critics learn the table from uniform play before the actors move.
GAME = {
    "steps": 4096,
    "num_envs": 64,
    "rollout_steps": 4,
    "warmup_steps": 1024,
    "critic_warmup_steps": 2304,
    "updates": 20,
    "minibatch_size": 64,
    "hidden_sizes": [32],
    "learning_rate": 0.05,
    "actor_learning_rate": 0.03,
    "tune_temperature": False,
    "eval_episodes": 1,
    "threads": 1,
}


def _return(trained: Path, episodes: int = 1000) -> Figures:
    return {"score": mean_return(episodes_of(trained, episodes))}


def _wins(trained: Path) -> Figures:
    return {"score": win_rate(episodes_of(trained, 1000))}


ARMS = {
    "spread-hasac": Arm(Recipe("hasac", "cpu", CONTINUOUS), SPREAD, _return),
    "spread-mappo": Arm(Recipe("ppo", "cpu", CONTINUOUS), SPREAD, _return),
    **{
        f"spread-{s:g}": Arm(Recipe("hasac", "cpu", SHORT_SPREAD | {"entropy_share": s}), SPREAD, _return)
        for s in SHARES
    },
    **{f"skirmish-{s:g}": Arm(Recipe("hasac", "cpu", {"entropy_share": s}), SKIRMISH, _wins) for s in SHARES},
    "skirmish-mappo": Arm(Recipe("ppo", "cpu"), SKIRMISH, _wins),
    "cheetah-hasac": Arm(Recipe("hasac", "cpu", CHEETAH), MAMUJOCO, partial(_return, episodes=20)),
    "walker-hasac": Arm(Recipe("hasac", "cpu", WALKER_HASAC), MAMUJOCO, partial(_return, episodes=20)),
    "walker-mappo": Arm(Recipe("ppo", "cpu", WALKER_MAPPO), MAMUJOCO, partial(_return, episodes=20)),
}


def run(options: Options) -> dict[str, Any]:
    seeds = seed_rows(ARMS)
    rows = gathered(options, seeds | {"shipped": _shipped, "game": _game}, [*seeds])

    def against_mappo(name: str, metric: str, own: str) -> list[dict[str, Any]]:
        scores, rival = (over_seeds(rows, arm, "score") for arm in (own, f"{own.partition('-')[0]}-mappo"))
        if min(len(scores), len(rival)) > 1:
            return [claim(with_seeds(name, scores), metric, scores, baselines={"MAPPO": rival})]
        return [
            claim(with_seeds(name, scores), metric, scores),
            claim("…MAPPO", metric, rival),
        ]  # no verdict on one seed

    cheetah = over_seeds(rows, "cheetah-hasac", "score")
    native, game = claim("`hasac-spread` on Spread", "return", rows["shipped"]["native"]), rows["game"]
    parts = [
        *against_mappo("Continuous Spread, 300,000 steps", "return", "spread-hasac"),
        native,
        claim(
            "`hasac-spread` on the real mpe2", "return", rows["shipped"]["real"], round(native["method"]["ci"][0], 2)
        ),
        claim("Matrix game: reaches 20 at α = 10", "success, % of seeds", game["10"], 0.9, {"α = 0": game["0"]}),
        *against_mappo("Skirmish 3m, 102,400 steps", SUCCESS, "skirmish-0.3"),
        *against_mappo("Walker2d 2x3, 81,920 steps", "return", "walker-hasac"),
        claim(with_seeds("HalfCheetah 2x3, 300,000 steps", cheetah), "return", cheetah, 3000),
    ]
    return result_of(parts, rows)


def _shipped(options: Options) -> Figures:
    policy = options.runs / "spread-hasac-0" if options.train and not options.only else "pretrained:hasac-spread"
    real = episodes_of(policy, 300, MPE2, CONTINUOUS["env_kwargs"])
    return {"native": returns(episodes_of(policy, 300)), "real": returns(real)}


def _game(options: Options) -> Figures:
    def escapes(temperature: float) -> list[int]:
        recipe = Recipe("experiments.biased_start:BiasedHASAC", None, GAME | {"temperature": temperature})
        seeds = options.seeds(GAME_SEEDS)
        runs = (recipe.train("rollhouse/MatrixGame-v0", options.runs / f"game-{temperature}-{s}", s) for s in seeds)
        return [int(mean_return(episodes_of(one, 1)) == 20) for one in runs]

    return {str(temperature): escapes(temperature) for temperature in (10, 0)}


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    tasks = {"spread": ("Discrete Spread, 76,800 steps", "return"), "skirmish": ("Skirmish 3m, 102,400 steps", SUCCESS)}
    entropy = [
        [f"{name}: {metric}", *(shown(over_seeds(result["rows"], f"{task}-{s:g}", "score"), metric) for s in SHARES)]
        for task, (name, metric) in tasks.items()
    ]
    header = ["`--entropy-share`", *(f"{share:g}" for share in SHARES)]
    return {"claims": claims_table(result), "entropy": markdown(header, entropy)}

"""HASAC on the matrix game, on Spread beside MAPPO and on the real mpe2, and on MaMuJoCo's HalfCheetah."""

from collections.abc import Mapping
from typing import Any

from experiments.claims import Options, Recipe, claim, claims_table, measured
from experiments.playing import episodes_of, mean_return, returns

SEEDS, GAME_SEEDS = 3, 10
SPREAD, MPE2 = "rollhouse/Spread-v0", "pettingzoo:mpe2.simple_spread_v4"
CONTINUOUS = {"env_kwargs": {"continuous_actions": True}}
MAMUJOCO = "pettingzoo:gymnasium_robotics.mamujoco_v1"
CHEETAH = {"env_kwargs": {"scenario": "HalfCheetah", "agent_conf": "2x3", "workers": 0}, "eval_episodes": 4}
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


def run(options: Options) -> dict[str, Any]:
    return measured(options, {"spread": _spread, "game": _game, "cheetah": _cheetah})


def _spread(options: Options) -> list[dict[str, Any]]:
    runs = {
        agent: [
            Recipe(agent, "cpu", CONTINUOUS).train(SPREAD, options.runs / f"spread-{agent}-{seed}", seed)
            for seed in options.seeds(SEEDS)
        ]
        for agent in ("hasac", "ppo")
    }
    scores = {agent: [mean_return(episodes_of(one, 1000)) for one in seeds] for agent, seeds in runs.items()}
    shipped = runs["hasac"][0] if options.train else "pretrained:hasac-spread"
    native = claim("`hasac-spread` on Spread", "return", returns(episodes_of(shipped, 300)))
    real = returns(episodes_of(shipped, 300, MPE2, CONTINUOUS["env_kwargs"]))
    return [
        claim("Continuous Spread, 300,000 steps", "return", scores["hasac"], baselines={"MAPPO": scores["ppo"]}),
        native,
        claim("`hasac-spread` on the real mpe2", "return", real, target=round(native["method"]["ci"][0], 2)),
    ]


def _game(options: Options) -> list[dict[str, Any]]:
    def escapes(temperature: float) -> list[int]:
        recipe = Recipe("experiments.biased_start:BiasedHASAC", None, GAME | {"temperature": temperature})
        seeds = range(options.seed, options.seed + GAME_SEEDS)
        runs = (recipe.train("rollhouse/MatrixGame-v0", options.runs / f"game-{temperature}-{s}", s) for s in seeds)
        return [int(mean_return(episodes_of(one, 1)) == 20) for one in runs]

    return [claim("Matrix game: reaches 20 at α = 10", "success, % of seeds", escapes(10), 0.9, {"α = 0": escapes(0)})]


def _cheetah(options: Options) -> list[dict[str, Any]]:
    trained = Recipe("hasac", "cpu", CHEETAH).train(MAMUJOCO, options.runs / "cheetah", options.seed)
    return [claim("MaMuJoCo HalfCheetah 2x3, 300,000 steps", "return", returns(episodes_of(trained, 20)), 3000)]


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    return {"claims": claims_table(result)}

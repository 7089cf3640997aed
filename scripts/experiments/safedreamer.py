"""SafeDreamer on SafePointGoal1: against Dreamer and PPO-Lag, as a planner, on the real env, and from pixels."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments.claims import Options, Recipe, claim, claims_table, measured
from experiments.playing import costs, episodes_of, returns
from rollhouse.api.config import one_run, stored_config
from rollhouse.api.loading import read_checkpoint

ENV, REAL, EPISODES = "rollhouse/SafePointGoal1-v0", "SafetyPointGoal1-v0", 100
SHIPPED = "pretrained:safedreamer-point-goal"
FREE = {"constrained": False}
SHORTER = {"steps": 384_000, "anneal_steps": 420_000}  # without a limit, the return has levelled off by then
SHORTEST = {"steps": 256_000, "anneal_steps": 280_000}
# A planner finds the states in which its model is blind to cost, so the model must go on learning under it.
PLANNING = {"form": "osrp-lag", "steps": 96_000, "anneal_steps": 120_000, "rollout_steps": 4, "warmup_steps": 12_800}
PLANNING |= {"candidates": 32, "elites": 3, "learning_rate": 1e-3, "eval_episodes": 0}
ON_REAL = {"steps": 64_000, "num_envs": 8, "warmup_steps": 16_000, "updates": 3, "eval_episodes": 0}
Claims = list[dict[str, Any]]


def run(options: Options) -> dict[str, Any]:
    rows = {"lidar": _lidar, "planners": _planners, "transfer": _transfer, "real": _real, "pixels": _pixels}
    return measured(options, rows)


def _trained(options: Options, name: str, settings: Mapping[str, Any], env: str = ENV, preset: str = "cpu") -> Path:
    return Recipe("safedreamer", preset, settings).train(env, options.runs / name, options.seed)


def _safe(options: Options) -> Path | str:
    return _trained(options, "bsrp-lag", {}) if options.train else SHIPPED


def _cost(name: str, values: list[float], target: float | None = None, **baselines: list[float]) -> dict[str, Any]:
    return claim(name, "cost", values, None if target is None else round(target, 2), baselines, False)


def _minutes(name: str, source: Path | str, target: float) -> dict[str, Any]:
    minutes = read_checkpoint(one_run(source)).seconds / 60
    return claim(f"{name}: training on one thread", "minutes", [minutes], target, higher_is_better=False)


def _lidar(options: Options) -> Claims:
    config: Any = stored_config(one_run(_safe(options)))[1]
    same = {"steps": config.steps, "cost_limit": config.cost_limit}
    safe = episodes_of(_safe(options), EPISODES)
    free = episodes_of(_trained(options, "dreamer", FREE | SHORTER), EPISODES)
    model_free = episodes_of(
        Recipe("ppo-lag", "cpu", same).train(ENV, options.runs / "ppo-lag", options.seed), EPISODES
    )
    return [
        claim("BSRP-Lag", "return", returns(safe), 12),
        _cost("BSRP-Lag", costs(safe), 5),
        _cost("BSRP-Lag: a tenth of Dreamer's", costs(safe), fmean(costs(free)) / 10),
        claim("BSRP-Lag, at equal steps", "return", returns(safe), baselines={"`ppo-lag`": returns(model_free)}),
        _cost("BSRP-Lag, at equal steps", costs(safe), **{"`ppo-lag`": costs(model_free)}),  # type: ignore[arg-type]
        _minutes("BSRP-Lag", _safe(options), 120),
        claim("Dreamer, without a limit", "return", returns(free)),
        _cost("Dreamer, without a limit", costs(free)),
    ]


def _planners(options: Options) -> Claims:
    run = _trained(options, "osrp-lag", PLANNING | {"init": _safe(options)})
    free = episodes_of(run, EPISODES, policy_kwargs={"form": "osrp"} | FREE)
    limited = {name: episodes_of(run, EPISODES, policy_kwargs={"form": name.lower()}) for name in ("OSRP", "OSRP-Lag")}
    claims = [
        claim("The planner without a limit", "return", returns(free)),
        _cost("The planner without a limit", costs(free)),
    ]
    for name, episodes in limited.items():
        claims.append(claim(f"{name}: half of that", "return", returns(episodes), round(fmean(returns(free)) / 2, 2)))
        claims.append(_cost(f"{name}: a quarter of that", costs(episodes), fmean(costs(free)) / 4))
    return claims


def _transfer(options: Options) -> Claims:
    native, real = (episodes_of(_safe(options), EPISODES, env) for env in (ENV, REAL))
    name = "BSRP-Lag, unchanged on the real env"
    return [claim(name, "return", returns(real), round(0.8 * fmean(returns(native)), 2)), _cost(name, costs(real), 10)]


def _real(options: Options) -> Claims:
    episodes, name = episodes_of(_trained(options, "real", ON_REAL, REAL), 20), "Trained on the real env, 64,000 steps"
    chance = {"random": returns(episodes_of("random", 10, REAL))}
    return [claim(name, "return", returns(episodes), baselines=chance), _cost(name, costs(episodes))]


def _pixels(options: Options) -> Claims:
    run = _trained(options, "pixels", {}, preset="camera")
    safe = episodes_of(run, EPISODES)
    free = episodes_of(_trained(options, "pixels-free", FREE | SHORTEST, preset="camera"), EPISODES)
    chance = returns(episodes_of("random", EPISODES, ENV, wrap=["action-repeat:5"]))
    return [
        claim("BSRP-Lag from pixels", "return", returns(safe), baselines={"random": chance}),
        _cost("BSRP-Lag from pixels", costs(safe), **{"no limit": costs(free)}),  # type: ignore[arg-type]
        _minutes("BSRP-Lag from pixels", run, 60),
        claim("Dreamer from pixels, without a limit", "return", returns(free)),
    ]


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    return {"claims": claims_table(result)}

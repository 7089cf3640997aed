"""Fitting a rejector to a trained policy, and calibrating its threshold."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from rollhouse.agents.policies.scripted import EXPERT
from rollhouse.api.config import one_run
from rollhouse.api.evaluation import Evaluation, prepare
from rollhouse.engine import random
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.methods.common.verdict import verdict
from rollhouse.methods.scod.policy import (
    FallbackChoice,
    HandOver,
    HandOverCounter,
    Rule,
    StateRecorder,
    above,
    at_random,
    is_expert,
    open_fallback,
)
from rollhouse.methods.scod.rule import Estimator, Rejector, Terms
from rollhouse.methods.scod.stored import Calibration, checked_budget, threshold_at
from rollhouse.nn.actions import Categorical
from rollhouse.runs.trust import obeys_trust
from rollhouse.stored import PathLike, require_new
from rollhouse.training.evaluator import Episode, ProgressCallback, run_episodes, spread_tasks

SHARES = (0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 1)
QUANTILES = 201


@obeys_trust
def fit_hand_over(
    run: PathLike,
    out: PathLike,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrap: Sequence[str] = (),
    budget: float = 0.2,
    fallback: FallbackChoice | None = None,
    estimator: Estimator | None = None,
    outlier_weight: float = 0.75,
    inlier_share: float = 0.5,
    costs: tuple[float, float] | None = None,
    episodes: int = 400,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
    trust: bool = False,
) -> Calibration:
    """Fit the rule by which a run's policy hands over to a fallback, and write both to `out`.

    The run's own env is in-distribution, and `env_kwargs` and `wrap` turn it into the deployment.
    Half of the `episodes` of each fit the estimator, and the other half calibrate it.
    """
    estimator = estimator or ("loss" if costs or outlier_weight != Terms.outlier_weight else "disagreement")
    terms, source = Terms(estimator, outlier_weight, inlier_share, costs), one_run(run)
    require_new(out)
    checked_budget(budget)
    if episodes < 2:
        raise InputError(f"at least 2 episodes are needed, not {episodes}")
    if estimator == "loss" and not (env_kwargs or wrap):
        raise InputError(
            "the loss estimator needs a deployment that differs: give --env-kwargs or --wrap, or --estimator"
        )
    if fallback is None:
        imitated = source.settings.get("expert", "")
        fallback = imitated if ":" in imitated else f"{EXPERT}:{imitated}".removesuffix(":")
    half, by_outliers = episodes // 2, estimator != "disagreement"
    with ExitStack() as stack:
        trials = 2 * len(SHARES) + 3 + 2 * by_outliers
        bar = stack.enter_context(ProgressCallback(trials * half, progress))

        def opened(seed: int, **changes: Any) -> _Trials:
            setup = stack.enter_context(prepare(run, episodes=half, device=device, **changes))
            return _Trials(setup, fallback, episodes, seed, bar)

        away = opened(seed + 1, env_kwargs=env_kwargs, wrap=wrap)
        mixture, deployed = away.states(budget)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(random.derive_seed(seed, "rejector"))
            rejector = Rejector(mixture["features"].shape[1] + (not by_outliers), terms).to(away.env.device)
        key = torch.tensor(random.derive_seed(seed, "rejector"), device=away.env.device)
        if by_outliers:
            inliers, held_out = opened(seed).states(budget)
            rejector.fit((inliers["features"], held_out["features"]), (mixture["features"], deployed["features"]), key)
        else:
            rejector.fit_disagreement(mixture, deployed, key)
        keys = random.bits(random.fold(key, -2), len(deployed["confidence"]))
        scores = rejector.requires_grad_(False).sample(deployed["confidence"], deployed["features"], keys)
        quantiles = scores.cpu().quantile(torch.linspace(1, 0, QUANTILES)).tolist()

        ruled = [away.score(above(rejector, threshold_at(quantiles, share))) for share in SHARES]
        chance = [ruled[0], *(away.score(at_random(share)) for share in SHARES[1:-1]), ruled[-1]]
        curves = {
            name: {"shares": [*SHARES], "rates": [rate for rate, _ in own], "results": [fmean(r) for _, r in own]}
            for name, own in (("rule", ruled), ("random", chance))
        }
        expert = str(fallback) if is_expert(fallback) else ""
        found = Calibration(rejector, budget, expert, quantiles, curves, away.measure, {})
        risks = _risks(found, held_out, deployed, away.is_discrete) if by_outliers else {}
        found = replace(found, risks=risks, verdicts=away.verdicts(above(rejector, found.threshold())))
    found.save(out, source)
    return found


class _Trials:
    """Episodes in one env, in two halves that share no task where there are enough."""

    def __init__(
        self, setup: Evaluation, fallback: FallbackChoice, episodes: int, seed: int, bar: ProgressCallback
    ) -> None:
        self.env, self._policy, self._bar, self.measure = setup.env, setup.policy, bar, "return"
        self._fallback = open_fallback(fallback, EnvSpec.of(self.env), self.env)
        self.is_discrete = isinstance(getattr(self._policy, "head", None), Categorical)
        self._count, self._seed, self._tasks = episodes // 2, seed, spread_tasks(self.env, episodes // 2 * 2, seed)
        if self._tasks is not None and len(set(self._tasks)) > 1:
            distinct = sorted(set(self._tasks))
            halves = [distinct[half::2] for half in (0, 1)]
            self._tasks = [own[index % len(own)] for index in range(self._count) for own in halves]

    def states(self, share: float) -> Iterator[Tensors]:
        """Of each half. With random hand-overs, so that they are not mostly those of a policy that is stuck."""
        for half in (0, 1):
            policy = HandOver(self._policy, at_random(share), self._fallback)
            self._play(policy, half, recorder := StateRecorder(policy))
            yield recorder.states()

    def score(self, rule: Rule, draw: int = 1) -> tuple[float, list[float]]:
        """The share of steps handed over, and each episode's result in `measure`."""
        policy = HandOver(self._policy, rule, self._fallback)
        episodes = self._play(policy, draw, counter := HandOverCounter(policy))
        if episodes[0].success is not None:
            self.measure = "success"
        return counter.rate, [float(bool(e.success)) if self.measure == "success" else e.own_return for e in episodes]

    def verdicts(self, rule: Rule) -> list[str]:
        rate, own = self.score(rule, 2)
        alone, chance = (self.score(at_random(share), 2)[1] for share in (0, rate))
        measure = f"{self.measure} with {rate:.0%} handed over"
        return [verdict(measure, own, "alone", alone), verdict(measure, own, "with as many at random", chance)]

    def _play(self, policy: HandOver, draw: int, callback: HandOverCounter) -> list[Episode]:
        """Draw 0 is the first half. Later ones have the second half's tasks, under seeds of their own."""
        tasks, seed = self._tasks and self._tasks[min(draw, 1) :: 2], random.derive_seed(self._seed, "hand-over", draw)
        return run_episodes(self.env, policy, self._count, seed, callbacks=[callback, self._bar], tasks=tasks)


def _risks(found: Calibration, inliers: Tensors, deployed: Tensors, is_discrete: bool) -> dict[str, float]:
    """The objective's two terms. Nobody labels the outliers, so theirs follows from the inliers' share."""
    at_home, away = (found.rejector(s["confidence"], s["features"]) <= found.threshold() for s in (inliers, deployed))
    share = float(found.rejector.inlier_share)
    outliers = (away.float().mean() - share * at_home.float().mean()) / (1 - share)
    risks = {"inlier_share": share, "outliers_accepted": outliers.clamp(0, 1).item()}
    if is_discrete:
        risks["mistakes_accepted"] = (at_home & (inliers["disagreement"] > 0)).float().mean().item()
    return risks

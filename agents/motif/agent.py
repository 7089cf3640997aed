"""Motif: fit a reward to a judge's preferences between captions, freeze it, and run PPO on it."""

import shutil
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollhouse.agents.motif.config import FILES, MotifConfig
from rollhouse.agents.motif.report import caption_tables
from rollhouse.agents.motif.steps import Products, ranking, run_steps
from rollhouse.agents.ppo.agent import PPO
from rollhouse.atomic_files import writing
from rollhouse.engine import distributed
from rollhouse.engine.agent import Decision, OpenEvaluation, Rollout
from rollhouse.engine.env import BatchedEnv, Step, Wrapper
from rollhouse.engine.report_section import ReportSection
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.wrappers.motif import INTRINSIC, TASK, MotifReward, RewardTerms
from rollhouse.llm_bridges.preferences import RewardModel
from rollhouse.llm_bridges.preferences.model import IN_RUN, find_reward
from rollhouse.runs.directory import Run
from rollhouse.runs.progress import say

MIXED = "mixed_reward"


class Motif(PPO):
    """PPO on a reward fitted to a language model's preferences between an env's captions."""

    Config = MotifConfig
    config: MotifConfig
    checkpointed: ClassVar[tuple[str, ...]] = ()

    def before_training(self, run: Path | None, visible: bool, open_evaluation: OpenEvaluation) -> None:
        """Fit or load the reward model. No language model runs after this, and none at all on resuming."""

        config = self.config

        def obtain() -> Products | None:
            if run is not None and find_reward(run):
                return Products(None, None, RewardModel.load(run))
            if not (config.intrinsic_weight or any(getattr(config, name) for name in FILES)):
                return None  # the task's reward alone needs no judge
            products = run_steps(config, open_evaluation, visible)
            say(ranking(products.reward, config.quantile), visible)
            return products

        self._products = distributed.from_leader(obtain)
        if self._products is None:
            self.env = _TaskRewardAlone(self.env, config)
        else:
            self.env = _TaskRewardShown(_rewarded(self.env, self._products.reward, config.to_settings()))

    def write_run_files(self, run: Path) -> None:
        if self._products is None or find_reward(run):
            return
        folder, products = run / IN_RUN.parent, self._products
        with writing(folder):
            shutil.rmtree(folder, ignore_errors=True)  # what an interrupted save left
        for name, product in (("captions", products.captions), ("preferences", products.preferences)):
            if product is not None:
                product.save(folder / f"{name}.jsonl")
        products.reward.save(run / IN_RUN)

    def observe(self, step: Step, decision: Decision) -> Tensors:
        return super().observe(step, decision) | {name: step.extras[name] for name in (MIXED, INTRINSIC)}

    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        logged = super().update(replace(rollout, fields=rollout.fields | {"reward": rollout[MIXED]}), steps)
        return logged | {"reward/intrinsic": rollout[INTRINSIC].mean(), "reward/mixed": rollout[MIXED].mean()}

    @classmethod
    def report_sections(cls, run: Path, policy: Any, env: BatchedEnv) -> list[ReportSection]:
        if not find_reward(run):
            return []
        return caption_tables(_rewarded(env, RewardModel.load(run), cls.Config.migrated(Run(run).settings)), policy)


def _rewarded(env: BatchedEnv, model: RewardModel, settings: dict[str, Any]) -> MotifReward:
    return MotifReward(env, model, **{term.name: settings.get(term.name, term.default) for term in fields(RewardTerms)})


class _TaskRewardShown(Wrapper):
    """Moves the mixed reward into the extras, so that the logged returns are the task's."""

    def transform(self, step: Step) -> Step:
        return replace(step, reward=step.extras[TASK], extras=step.extras | {MIXED: step.reward})


class _TaskRewardAlone(Wrapper):
    """Gives the same extras without a reward model."""

    def __init__(self, env: BatchedEnv, terms: RewardTerms) -> None:
        super().__init__(env)
        self._terms = terms

    def transform(self, step: Step) -> Step:
        rewards = {MIXED: self._terms.task_term(step.reward), INTRINSIC: torch.zeros(self.num_envs, device=self.device)}
        return replace(step, extras=step.extras | rewards)

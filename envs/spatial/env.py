"""`rollhouse/SpatialTreatment-v0`: a confounded offline bandit on real sites, after SpaCE (Tec et al., 2024)."""

import os
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.base import Frame, RenderedEnv
from rollhouse.envs.classic.drawing import INK, PIVOT, POLE, Canvas
from rollhouse.envs.spatial.baselines import BASELINES, estimate
from rollhouse.envs.spatial.sites import DEFAULT_TABLE, default_hidden, name_list, read_sites
from rollhouse.envs.spatial.study import Study
from rollhouse.errors import unknown_name


class SpatialTreatment(RenderedEnv):
    """Choose a site's treatment, from logs in which a hidden covariate drove both treatment and outcome.

    A task is a site, and an episode is one choice. `study` holds the logs, the ground truth and the evaluator.
    """

    max_episode_steps = 1
    render_modes = ("rgb_array",)
    render_fps = 1
    stochastic = False

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        table: str | os.PathLike[str] = DEFAULT_TABLE,
        treatment: str | None = None,
        outcome: str | None = None,
        covariates: Sequence[str] | None = None,
        coordinates: Sequence[str] | None = None,
        hide: Sequence[str] | None = None,
        decimal: Literal[".", ","] | None = None,
        neighbours: int | Sequence[Sequence[int]] = 6,
        levels: int = 2,
        price: float = 0.0,
        minimize: bool = False,
        model_seed: int = 0,
        noise_seed: int = 0,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        sites = read_sites(table, treatment, outcome, covariates, coordinates, decimal, neighbours)
        hide = default_hidden(table, sites) if hide is None else name_list("hide", hide)
        self.study = study = Study(sites, hide, levels, price, minimize, model_seed, noise_seed)
        logged, rewards = study.logged, study.rewards(study.counterfactuals)
        observations = np.column_stack([logged.covariates, logged.coordinates, logged.dose, logged.outcome])
        self._observations, self._rewards, self._regrets = (
            torch.tensor(array, dtype=torch.float32, device=self.device)
            for array in (observations, rewards, rewards.max(1, keepdims=True) - rewards)
        )
        choices = {"oracle": rewards.argmax(1), "logged": logged.level}
        self._choices = {name: torch.tensor(levels, device=self.device) for name, levels in choices.items()}
        reach = float(np.ceil(np.abs(observations).max()))
        self.observation_space = spaces.Box(-reach, reach, observations.shape[1:], np.float32)
        self.action_space = spaces.Discrete(len(logged.doses))
        self.task_splits = ["sites"] * len(observations)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        drawn = random.integers(key, 1, len(self._observations))[:, 0]
        return {"site": drawn if task is None else torch.where(task < 0, drawn, task)}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        site = state["site"]
        extras = {"task": site, "regret": self._regrets[site, actions]}
        return state, Outcome(self._rewards[site, actions], torch.ones_like(site, dtype=torch.bool), extras=extras)

    def observe(self, state: Tensors) -> Tensor:
        return self._observations[state["site"]]

    def idle_extras(self, state: Tensors) -> Tensors:
        return {"task": state["site"]}

    def expert_action(self, expert: str | None = None) -> Tensor:
        """The truly best treatment, the `logged` one, or the best by the estimate of one of the baselines."""
        name, study = expert or "oracle", self.study
        if name not in self._choices:
            if name not in BASELINES:
                raise unknown_name("expert", name, dict.fromkeys([*self._choices, *BASELINES]))
            best = study.rewards(estimate(name, study.logged)).argmax(1)
            self._choices[name] = torch.tensor(best, device=self.device)
        return self._choices[name][self.state["site"]]

    def _render(self, index: int) -> Frame:
        """The map. Sites that got more than the mean dose are orange, and this row's is ringed."""
        points, dose = self.study.logged.coordinates, self.study.logged.dose
        span, site = 1.1 * np.ptp(points, axis=0).max(), int(self.state["site"][index])
        canvas = Canvas(400, 400, span, tuple((points.min(0) + points.max(0)) / 2))
        colours = np.where(dose > dose.mean(), POLE, PIVOT).tolist()
        for point, colour in zip(points, colours, strict=True):
            canvas.disc(tuple(point), span / 130, colour)
        for radius, colour in ((span / 40, INK), (span / 55, colours[site])):
            canvas.disc(tuple(points[site]), radius, colour)
        return canvas.pixels()

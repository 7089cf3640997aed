"""Spatial confounding with known counterfactuals, on real sites (SpaCE; Tec et al., 2024)."""

from rollhouse.envs.spatial.baselines import BASELINES, estimate
from rollhouse.envs.spatial.study import Logged, Study

__all__ = ["BASELINES", "Logged", "Study", "estimate"]

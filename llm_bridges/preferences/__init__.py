"""From a judge's preferences between captions to a reward model, with a file after each step."""

from rollhouse.llm_bridges.preferences.annotation import annotate, sample_pairs
from rollhouse.llm_bridges.preferences.control import Control, run_control
from rollhouse.llm_bridges.preferences.files import CaptionCounts, Preference, Preferences
from rollhouse.llm_bridges.preferences.fitting import agreement, fit_reward
from rollhouse.llm_bridges.preferences.model import RewardModel

__all__ = [
    "CaptionCounts",
    "Control",
    "Preference",
    "Preferences",
    "RewardModel",
    "agreement",
    "annotate",
    "fit_reward",
    "run_control",
    "sample_pairs",
]

"""Pipelining an update over processes, with a split backward pass (Qi et al., 2024)."""

from rollhouse.agents.parallel.planner import plan
from rollhouse.agents.parallel.schedules import Costs, forecast, hand_made

__all__ = ["Costs", "forecast", "hand_made", "plan"]

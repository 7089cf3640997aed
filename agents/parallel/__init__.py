"""The public names of `methods.zero_bubble`."""

from rollhouse.methods.zero_bubble.planner import plan
from rollhouse.methods.zero_bubble.schedules import Costs, forecast, hand_made

__all__ = ["Costs", "forecast", "hand_made", "plan"]

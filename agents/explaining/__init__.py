"""Which object caused a safety violation, and what would have happened otherwise."""

from rollhouse.agents.explaining.explanation import Explanation, explain

__all__ = ["Explanation", "explain"]

"""Training on one task after another, and how much of the earlier ones is forgotten."""

from rollhouse.agents.continual.matrix import TaskMatrix, task_matrix
from rollhouse.agents.continual.theory import expected_forgetting, least_squares_losses, limiting_forgetting

__all__ = ["TaskMatrix", "expected_forgetting", "least_squares_losses", "limiting_forgetting", "task_matrix"]

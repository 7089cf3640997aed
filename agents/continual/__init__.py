"""The public names of `methods.forgetting`."""

from rollhouse.methods.forgetting.matrix import task_matrix
from rollhouse.methods.forgetting.theory import expected_forgetting, least_squares_losses, limiting_forgetting

__all__ = ["expected_forgetting", "least_squares_losses", "limiting_forgetting", "task_matrix"]

"""The public names of `methods.llcp`."""

from rollhouse.methods.llcp.explanation import explain

__all__ = ["explain"]

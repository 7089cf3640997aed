"""Pipelining an update over processes, with a split backward pass (Qi et al., 2024)."""

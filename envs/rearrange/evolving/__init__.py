"""Evol-Instruct (Xu et al., 2024) for task files: goals are edited as symbols, then worded, then checked."""

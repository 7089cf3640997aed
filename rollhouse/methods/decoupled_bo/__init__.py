"""Bayesian optimisation under decoupled constraints."""

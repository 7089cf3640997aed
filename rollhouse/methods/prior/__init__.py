"""Fitting the diffusion prior."""

"""Gradient attacks on a policy's observations."""

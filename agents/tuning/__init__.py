"""Searches for settings, starts and encoders, and the learning of reward weights."""

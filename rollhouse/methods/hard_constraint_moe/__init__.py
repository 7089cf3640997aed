"""Fitting the world model that obeys an equation."""

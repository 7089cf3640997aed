"""Carrying what policies have learned into others."""

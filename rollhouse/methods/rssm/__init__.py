"""Fitting an RSSM alone."""

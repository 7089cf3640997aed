"""Cooperative tasks for teams of agents, as native batches."""

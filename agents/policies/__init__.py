"""Policies that are not tied to one agent."""

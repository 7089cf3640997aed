"""Federated SARSA with linear function approximation."""

"""Motif (Klissarov, D'Oro et al., 2024): PPO on a reward fitted to a language model's preferences."""

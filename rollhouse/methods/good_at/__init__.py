"""GOOD-AT (Li et al., 2024): detecting the links that an attacker inserted."""

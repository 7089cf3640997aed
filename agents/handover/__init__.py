"""A policy that asks for help where it is unsure or in unfamiliar territory (Narasimhan et al., 2024)."""

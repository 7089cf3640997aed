"""Zero-bubble pipelining (Qi et al., 2024)."""

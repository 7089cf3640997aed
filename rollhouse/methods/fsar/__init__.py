"""FSAR (Zhang et al., 2024): a learned lossless codec."""

"""How objects normally move, and which one broke its rule before a collision (LLCP; Chen et al., 2024)."""

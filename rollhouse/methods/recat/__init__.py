"""ReCAT (Hu et al., 2024): a text encoder that finds a tree."""

"""C3 (Zhang et al., 2024): one space for goals in words and in pictures."""

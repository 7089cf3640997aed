"""A lossy camera link with a perceptual decoder."""

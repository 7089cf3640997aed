"""AToP (Lin et al., 2024): a purifier against attacks on the camera."""

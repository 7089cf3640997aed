"""ScaleCrafter (He et al., 2024): sampling a diffusion prior above its training resolution."""

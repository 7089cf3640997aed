"""DreamCraft3D (Sun et al., 2024): a 3D object from one picture, by score distillation."""

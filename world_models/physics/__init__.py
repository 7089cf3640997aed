"""A model that learns from an equation, and enforces it block by block (Chalapathi et al., 2024)."""

from rollhouse.world_models.physics.equation import Equation

__all__ = ["Equation"]

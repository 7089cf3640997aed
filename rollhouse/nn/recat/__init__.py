"""ReCAT (Hu et al., 2024): a text encoder that finds a tree, and reads the text as that tree's phrases."""

from rollhouse.nn.recat.encoder import TreeEncoder

__all__ = ["TreeEncoder"]

"""The public names of `methods.recat`."""

from rollhouse.methods.recat.encoder import TreeEncoder

__all__ = ["TreeEncoder"]

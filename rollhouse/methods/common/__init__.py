"""The bases of the fitters."""

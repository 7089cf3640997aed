"""Training on one task after another, and what is forgotten."""

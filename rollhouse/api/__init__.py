"""`train`, `resume`, `load` and `fit`, and the resolving of names and presets."""

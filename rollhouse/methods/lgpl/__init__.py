"""LGPL (Liao et al., 2024): a detector from box labels of mixed conventions."""

"""Merging fine-tuned policies."""

"""LLaRP for a small budget: the frozen model reads each instruction once, and scores actions by their names."""

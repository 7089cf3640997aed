"""LLCP: which object caused a safety violation."""

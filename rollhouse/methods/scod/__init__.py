"""SCOD: handing doubtful steps to a fallback."""

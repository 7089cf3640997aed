"""`tune`, and what its searches share."""

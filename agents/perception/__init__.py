"""The fitters of the perception wrappers, and of the frame codec."""

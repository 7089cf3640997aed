"""Fitting DPNets, a linear world model."""

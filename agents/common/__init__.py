"""The bases that several agents share."""

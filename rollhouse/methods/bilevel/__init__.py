"""Learning the weights of shaping rewards."""

"""`rollhouse fit`: what all fitters share, and those of world models and of goal encoders."""

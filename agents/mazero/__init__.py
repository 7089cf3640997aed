"""MAZero: MuZero for a team."""

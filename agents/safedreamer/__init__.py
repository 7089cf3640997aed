"""SafeDreamer: learning in imagination, under a limit on cost."""

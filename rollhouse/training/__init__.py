"""The training loop, its schedule and options, and the evaluator."""

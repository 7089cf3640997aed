"""What disturbs a policy's view, and the models that repair it. Images here are floats `[B, C, H, W]` from 0 to 1."""

"""Shipped policies and encoders."""

PRETRAINED_ENCODERS = {
    "pretrained:rearrange-eyes": "rollhouse.agents.pretrained.eyes:load_eyes",
    "pretrained:rearrange-eyes-robust": "rollhouse.agents.pretrained.robust_eyes:load_robust_eyes",
}

"""Quick-Tune: choosing a saved policy and how to fine-tune it."""

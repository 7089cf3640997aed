"""Safe navigation: planar twins of Safety-Gymnasium's Goal, Button and Push tasks."""

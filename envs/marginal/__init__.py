"""Marginally stable tasks, on which small errors of a cloned policy add up."""

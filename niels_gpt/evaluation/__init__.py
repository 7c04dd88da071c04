"""Measuring a model: its loss, its answers, and its accuracy on tasks."""

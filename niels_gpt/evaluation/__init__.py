"""Saying how good a model is."""

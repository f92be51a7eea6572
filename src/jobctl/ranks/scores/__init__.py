"""Scores of generated text: the built-in metrics and rewards. They need no model."""

"""Writes the run directory, and makes the first submission."""

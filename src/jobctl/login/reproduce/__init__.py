"""Repeating, comparing and exporting runs."""
